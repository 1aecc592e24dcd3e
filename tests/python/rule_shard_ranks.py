"""What each rank of rule_shards_test.py does. It saves its results for the test to judge."""

import sys
from pathlib import Path

import ranks
import torch
from process_group import two_ranks
from torch.distributed.fsdp import fully_shard

from kiln import optim
from kiln.torch import Adafactor, AdamW8bit, Optimizer

FACTORED = optim.chain(optim.clip_by_global_norm(5), optim.adafactor(0.1, 1))
MUON = optim.MultiSteps(optim.chain(optim.clip_by_global_norm(5), optim.muon(0.1, ns_steps=2)), 2)
RULES = {
    "lamb": lambda params: Optimizer(params, optim.lamb(0.1, weight_decay=0.1)),
    "adafactor": lambda params: Optimizer(params, FACTORED),
    "muon": lambda params: Optimizer(params, MUON),
    "coded": lambda params: Optimizer(
        params, optim.adamw(0.01), state_dtype=torch.int8, master_weights=True
    ),
}
DROP_INS = {
    "Adafactor": Adafactor,
    "AdamW8bit": lambda params: AdamW8bit(params, min_8bit_size=256, master_weights=True),
}
# The shards of `blocks` and `flat` begin at blocks of 256, as those of `odd` do not. One rank gets
# none of `flat`. `table` is not sharded.
SHAPES = {"blocks": (3, 384), "flat": (1, 512), "bias": (5,), "table": (4, 6)}


def start(name, wrap=lambda model: model):
    dtype = torch.bfloat16 if name in ("coded", "AdamW8bit") else torch.float32
    model = wrap(ranks.Model(dtype, **SHAPES))
    return model, (RULES | DROP_INS)[name](model.parameters())


def run(model, optimizer, steps):
    ranks.run("", model, optimizer, steps)
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in optimizer.master_weights()]


def main(folder, mesh):
    def shard(model):
        return fully_shard(model, mesh=mesh, ignored_params={model.whole, model.table})

    results = {}
    for name in RULES | DROP_INS:
        first, second = start(name, shard), start(name, shard)
        run(*first, range(3))
        ranks.save(*first, folder / name)
        ranks.load(*second, folder / name)
        results[name] = run(*first, range(3, 6)), run(*second, range(3, 6))
    model, optimizer = first
    results["codes"] = optimizer.state[model.blocks]["state1"].to_local()
    torch.save(results, folder / f"rank{torch.distributed.get_rank()}.pt")


if __name__ == "__main__":
    with two_ranks() as both:
        main(Path(sys.argv[1]), both)
