"""What each rank of distributed_test.py does. It saves its results for the test to judge."""

import math
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from process_group import two_ranks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from kiln import optim
from kiln.torch import AdamW, AdamWScheduleFree, Lion, Optimizer

RATE = optim.warmup_constant_schedule(0, 0.1, 2)
AVERAGE = optim.schedule_free(optim.adamw(RATE, b1=0), RATE)
RULE = optim.MultiSteps(optim.chain(optim.clip_by_global_norm(0.1), AVERAGE), 2)
NOISY = {"stochastic_rounding": True, "seed": 3}
# The noisy ones have no sum, whose order would depend on the shards.
OPTIMIZERS = {
    "rule": lambda params: Optimizer(params, optim.apply_if_finite(RULE, 5)),
    "noisy rule": lambda params: Optimizer(params, optim.MultiSteps(AVERAGE, 2), **NOISY),
    "noisy AdamW": lambda params: AdamW(params, 0.01, **NOISY),
    "noisy Lion": lambda params: Lion(params, 0.01, **NOISY),
    "noisy AdamWScheduleFree": lambda params: AdamWScheduleFree(params, 0.01, **NOISY),
}


class Model(torch.nn.Module):
    """Two ranks split `odd` unevenly, and one gets none of `row`. `whole` is not sharded."""

    def __init__(self, dtype, **more):
        super().__init__()
        self.shapes = {"odd": (7, 601), "row": (1, 9), "whole": (300,)} | more
        random = torch.Generator().manual_seed(0)
        for name, shape in self.shapes.items():
            setattr(self, name, torch.nn.Parameter(torch.randn(shape, generator=random).to(dtype)))

    def forward(self, step, poison):
        """Its gradients are the same on every rank, so their mean is exact."""
        random = torch.Generator().manual_seed(step)
        loss = 0
        for p in (getattr(self, name) for name in self.shapes):
            gradient = torch.randn(p.shape, generator=random).to(p)
            if p is self.odd:
                gradient[-1, -1] += poison
            loss = loss + (p * gradient).sum()
        return loss


def start(name, wrap=lambda model: model):
    model = wrap(Model(torch.float32 if name == "rule" else torch.bfloat16))
    optimizer = OPTIMIZERS[name](model.parameters())
    if isinstance(optimizer, AdamWScheduleFree):
        optimizer.train()
    return model, optimizer


def run(name, model, optimizer, steps, has_poison=True):
    for step in steps:
        optimizer.zero_grad()
        model(step, math.inf if has_poison and name == "rule" and step == 1 else 0).backward()
        optimizer.step()
    tensors = [p.detach() for p in model.parameters()]
    if name.endswith("rule"):
        tensors += optim.schedule_free_eval_params(optimizer, model.parameters())
    if name == "rule":
        group = optimizer.param_groups[0]
        tensors += [group["clip_norm"], group["apply_if_finite_total_notfinite"]]
    return [x.full_tensor() if isinstance(x, DTensor) else x.clone() for x in tensors]


def save(model, optimizer, folder):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder):
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])


def main(folder, mesh):
    rank = dist.get_rank()
    torch.manual_seed(rank)

    def shard(model):
        return fully_shard(model, mesh=mesh, ignored_params={model.whole})

    results = {}
    for name in OPTIMIZERS:
        replicated = start(name, torch.nn.parallel.DistributedDataParallel)
        results["ddp", name] = run(name, *replicated, range(8), has_poison=rank == 1)
        sharded = start(name, shard)
        run(name, *sharded, range(4))
        save(*sharded, folder / f"two {name}")
        results["fsdp", name] = run(name, *sharded, range(4, 8))
        grown = start(name, shard)
        load(*grown, folder / f"one {name}")
        results["grown", name] = run(name, *grown, range(4, 8))

    model = sharded[0]
    results["shards"] = [model.odd.to_local().shape[0], model.row.to_local().shape[0]]
    torch.save(results, folder / f"rank{rank}.pt")


if __name__ == "__main__":
    with two_ranks() as both:
        main(Path(sys.argv[1]), both)
