"""What each rank of muon_test.py does. It saves its results for the test to judge."""

import sys
from pathlib import Path
from unittest import mock

import torch
from process_group import two_ranks
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from kiln.torch import Muon, _muon_shards, _owners

STEPS = 2
# Two ranks split the first unevenly and the third by columns. One gets none of the second.
SPLIT = [(7, 40), (1, 16), (72, 32), (48, 24)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        shapes = [(3, 16, 8), (9,), *SPLIT]
        self.weights = torch.nn.ParameterList([torch.randn(shape) for shape in shapes])

    def forward(self):
        """Its gradients are the same on every rank, so their mean is exact."""
        return sum((p * torch.randn(p.shape)).sum() for p in self.weights)


def run(model):
    *rest, last = model.parameters()
    optimizer = Muon([{"params": rest}, {"params": [last], "heads": 3}], 0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model().backward()
        optimizer.step()
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def run_sharded(mesh):
    def placement(p):
        return Shard(int(p.shape == SPLIT[2]))

    return run(fully_shard(Model(), mesh=mesh, shard_placement_fn=placement))


def main(mesh, folder):
    step = _muon_shards.Step
    with mock.patch.object(step, "work", autospec=True, side_effect=step.work) as spy:
        results = {"one round": run_sharded(mesh)}
        results["owned"] = [tuple(x.shape) for call in spy.call_args_list for x in call.args[2]]
        spy.reset_mock()
    with mock.patch.object(_owners, "ROUND_ELEMENTS", 1):
        results["several rounds"] = run_sharded(mesh)
    with mock.patch.object(_owners, "_team_of", return_value=None):
        results["everywhere"] = run_sharded(mesh)
    torch.save(results, folder / f"rank{mesh.get_rank()}.pt")


if __name__ == "__main__":
    with two_ranks() as both:
        main(both, Path(sys.argv[1]))
