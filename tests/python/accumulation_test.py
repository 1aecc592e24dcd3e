"""MultiSteps over calls that DDP or FSDP2 does not reduce. Run as a script, this is one rank."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from process_group import two_ranks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import kiln
from kiln import optim
from kiln.torch import Optimizer

PLAIN = optim.MultiSteps(optim.sgd(1), 2)
CLIPPED = optim.apply_if_finite(optim.chain(optim.clip_by_global_norm(3), PLAIN), 5)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4))
        self.rare = torch.nn.Parameter(torch.zeros(4))

    def forward(self, gradient, uses_rare=True):
        return (self.weight.sum() + (self.rare.sum() if uses_rare else 0)) * gradient


def under_ddp(rule, calls, *, wraps_first=True, scaler=None):
    """Each call is this rank's gradient, whether DDP reduces it, and whether `rare` is used."""
    model = Model()
    ddp = DistributedDataParallel(model) if wraps_first else None
    optimizer = Optimizer(model.parameters(), rule)
    ddp = ddp or DistributedDataParallel(model)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for gradient, syncs, uses_rare in calls:
        with contextlib.nullcontext() if syncs else ddp.no_sync():
            scaler.scale(ddp(gradient, uses_rare)).backward()
        with torch.no_grad():
            ddp(gradient)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [p[0].item() for p in model.parameters()]


def under_fsdp(mesh, rule, calls):
    model = fully_shard(Model(), mesh=mesh)
    optimizer = Optimizer(model.parameters(), rule)
    for gradient, syncs in calls:
        model.set_requires_gradient_sync(syncs)
        model(gradient).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p.full_tensor()[0].item() for p in model.parameters()]


def outcome(run, *arguments, **options):
    try:
        return run(*arguments, **options)
    except kiln.ArgumentError as error:
        return str(error)


def main(folder, rank, mesh):
    own = [1.0, 3.0][rank]
    one_round = [(own, False, True), (own, True, True)]
    poisoned = [([1.0, torch.inf][rank], False, True), ([-4.0, 6.0][rank], False, True)]
    results = {
        "round": under_ddp(PLAIN, one_round),
        "wrapped later": under_ddp(PLAIN, one_round * 2, wraps_first=False),
        "ends unsynced": under_ddp(PLAIN, one_round[::-1]),
        "used by one": under_ddp(PLAIN, [(own, False, rank == 1), (own, True, True)]),
        "clipped": under_ddp(CLIPPED, [*poisoned, (0.5, True, True)]),
        "scaled": outcome(under_ddp, PLAIN, one_round, scaler=torch.amp.GradScaler("cpu")),
        "scaled, synced": under_ddp(
            PLAIN, [(own, True, True)] * 2, scaler=torch.amp.GradScaler("cpu")
        ),
        "shards": under_fsdp(mesh, PLAIN, [(own, False), (3 * own, True)] * 2),
        "shards, ends unsynced": outcome(under_fsdp, mesh, PLAIN, [(own, True), (own, False)]),
        "shards, clipped": outcome(under_fsdp, mesh, CLIPPED, [(own, False)]),
    }
    torch.save(results, folder / f"rank{rank}.pt")
    dist.barrier()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    own = {"PYTHONPATH": str(Path(kiln.__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | own | {"CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen([sys.executable, __file__, folder, rank], env=environment) for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(folder / f"rank{rank}.pt") for rank in range(2))
    assert first == second
    return first


def test_a_round_under_no_sync_takes_the_mean_of_every_rank_and_call(results):
    assert results["round"] == results["ends unsynced"] == [-2, -2]
    assert results["wrapped later"] == [-4, -4]


def test_a_gradient_that_only_one_rank_has_reaches_both(results):
    assert results["used by one"] == [-2, -(1.5 + 2) / 2]


def test_a_clip_and_a_check_outside_the_round_see_the_mean_of_the_ranks(results):
    assert results["clipped"] == [-(1 + 0.5) / 2] * 2


def test_a_grad_scaler_is_refused_only_under_no_sync(results):
    assert results["scaled, synced"] == [-2, -2]
    assert "MultiSteps cannot run under no_sync with a GradScaler" in results["scaled"]


def test_gradients_that_fsdp_holds_back_count_for_their_round(results):
    assert results["shards"] == [-2 * (2 + 6) / 2] * 2


def test_fsdp_may_not_hold_back_what_a_rule_needs_in_that_call(results):
    assert "this call would end a round" in results["shards, ends unsynced"]
    assert "MultiSteps must be the outermost rule" in results["shards, clipped"]


if __name__ == "__main__":
    shared, own_rank = Path(sys.argv[1]), int(sys.argv[2])
    with two_ranks(init_method=f"file://{shared}/store", rank=own_rank) as both:
        main(shared, own_rank, both)
