"""What each rank of rule_shards_test.py does. It saves its results for the test to judge."""

import sys
from pathlib import Path

import ranks
import torch
from process_group import two_ranks
from torch.distributed.fsdp import fully_shard

import kiln
from kiln import optim
from kiln.torch import Adafactor, Optimizer

FACTORED = optim.chain(optim.clip_by_global_norm(5), optim.adafactor(0.1, 1))
OPTIMIZERS = {
    "lamb": lambda params: Optimizer(params, optim.lamb(0.1, weight_decay=0.1)),
    "adafactor": lambda params: Optimizer(params, FACTORED),
    "coded": lambda params: Optimizer(
        params, optim.adamw(0.01), state_dtype=torch.int8, master_weights=True
    ),
}


def start(name, wrap=lambda model: model):
    model = wrap(ranks.Model(torch.bfloat16 if name == "coded" else torch.float32))
    return model, OPTIMIZERS[name](model.parameters())


def run(model, optimizer, steps):
    ranks.run("", model, optimizer, steps)
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in optimizer.master_weights()]


def main(folder, mesh):
    def shard(model):
        return fully_shard(model, mesh=mesh, ignored_params={model.whole})

    results = {}
    for name in OPTIMIZERS:
        first, second = start(name, shard), start(name, shard)
        run(*first, range(3))
        ranks.save(*first, folder / name)
        ranks.load(*second, folder / name)
        results[name] = run(*first, range(3, 6)), run(*second, range(3, 6))
    for name, make in ("muon", lambda x: Optimizer(x, optim.muon(1))), ("drop-in", Adafactor):
        try:
            make(first[0].parameters()).step()
        except kiln.ArgumentError as error:
            results[name] = str(error)
    torch.save(results, folder / f"rank{torch.distributed.get_rank()}.pt")


if __name__ == "__main__":
    with two_ranks() as both:
        main(Path(sys.argv[1]), both)
