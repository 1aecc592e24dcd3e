"""Ran under release 0.1. drop_ins.pt has each drop-in after three steps, and after two more.

pickled_drop_ins.pt has whole optimizers after one step on float16 weights.
"""

import copy
import itertools
from pathlib import Path
from typing import Any

import torch

import kiln.torch

NAMES = ("AdamW", "Lion", "AdamWScheduleFree", "AdamW8bit", "Lion8bit")
DTYPES = ("float32", "bfloat16", "float16")


def run(name: str, dtype: str, options: dict[str, Any]) -> dict[str, Any]:
    random = torch.Generator().manual_seed(0)

    def draw() -> list[torch.Tensor]:
        kind = getattr(torch, dtype)
        return [torch.randn(shape, generator=random).to(kind) for shape in ((5, 8), ())]

    weights = draw()
    if "8bit" in name:
        options = options | {"min_8bit_size": 32}
    optimizer = getattr(kiln.torch, name)(weights, lr=0.05, weight_decay=0.1, **options)
    getattr(optimizer, "train", lambda: None)()
    gradients = [draw() for _ in range(5)]
    record: dict[str, Any] = {"gradients": gradients[3:]}
    for step in range(5):
        if step == 3:
            record |= copy.deepcopy({"weights": weights, "checkpoint": optimizer.state_dict()})
        for weight, gradient in zip(weights, gradients[step], strict=True):
            weight.grad = gradient
        optimizer.step()
    return record | {"later": weights}


runs = {}
for name, dtype in itertools.product(NAMES, DTYPES):
    runs[f"{name} {dtype}"] = run(name, dtype, {})
    runs[f"{name} {dtype} stochastic"] = run(name, dtype, {"stochastic_rounding": True, "seed": 7})
for name in NAMES[:3]:
    runs[f"{name} float32 float16-state"] = run(name, "float32", {"state_dtype": torch.float16})
torch.save(runs, Path(__file__).with_name("drop_ins.pt"))

pickled = {}
for name in NAMES:
    weight = torch.ones(4, dtype=torch.float16)
    weight.grad = torch.ones_like(weight)
    pickled[name] = getattr(kiln.torch, name)([weight], lr=0.125, weight_decay=0)
    getattr(pickled[name], "train", lambda: None)()
    pickled[name].step()
torch.save(pickled, Path(__file__).with_name("pickled_drop_ins.pt"))
