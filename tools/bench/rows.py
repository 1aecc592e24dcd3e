"""Times `softmax` and `rms_norm` on a GPU beside a copy, and their gradients beside torch's.

usage: python tools/bench/rows.py [PART...]
"""

from collections.abc import Callable

import torch
from results import record
from timing import Run, Shape, check, chosen_parts, race, randn, summarize
from torch.nn import functional

import kiln
from kiln.torch import differentiable

ROW_SET = [
    *((262144, 128), (32768, 768), (16384, 4096), (4096, 32768)),
    *((2048, 131072), (4096, 50257), (32, 131072)),
]
OTHER_LENGTHS = [1, 7, 100, 1000, 5120, 11008, 151936, 1000000]
ELEMENTS = 1 << 26

PEERS: dict[str, Callable[..., torch.Tensor]] = {
    "softmax": lambda x: x.softmax(1),
    "rms_norm": lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
}


def inputs_of(name: str, shape: Shape, dtype: torch.dtype) -> list[torch.Tensor]:
    shapes = [shape] if name == "softmax" else [shape, shape[1:]]
    return [randn(each).to(dtype) for each in shapes]


def compare(name: str, ours: Run, peer: str, theirs: Run) -> float:
    seconds, peer_seconds = race(ours, theirs, rounds=3)
    print(
        f"{name:44}{seconds * 1e6:9.1f} us   {peer} {peer_seconds * 1e6:7.1f} us"
        f"   {peer_seconds / seconds:5.2f}x",
        flush=True,
    )
    record(name, peer, seconds, peer_seconds)
    return peer_seconds / seconds


def forward(name: str, shape: Shape, dtype: torch.dtype = torch.bfloat16) -> float:
    kernel = kiln.kernel(name)
    x, *rest = inputs_of(name, shape, dtype)
    y = torch.full_like(x, torch.nan)
    kernel(x, y, *rest)
    check(y, PEERS[name](*(each.float() for each in (x, *rest))))
    title = f"{name} {list(shape)} {str(dtype).removeprefix('torch.')}"
    return compare(title, lambda: kernel(x, y, *rest), "copy", lambda: y.copy_(x))


def backward(name: str, shape: Shape) -> float:
    inputs = [x.requires_grad_() for x in inputs_of(name, shape, torch.bfloat16)]
    seed = randn(shape)
    ours, theirs = differentiable(kiln.kernel(name))(*inputs), PEERS[name](*inputs)

    def gradients(y: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(y, inputs, seed, retain_graph=True)

    for got, expected in zip(gradients(ours), gradients(theirs), strict=True):
        check(got, expected)
    title = f"{name} backward {list(shape)}"
    return compare(title, lambda: gradients(ours), "torch", lambda: gradients(theirs))


def row_set() -> list[float]:
    cases = [("softmax", shape) for shape in ROW_SET] + [("rms_norm", s) for s in ROW_SET[:4]]
    return [forward(name, shape) for name, shape in cases]


def lengths() -> list[float]:
    return [forward(name, (ELEMENTS // n, n)) for name in PEERS for n in OTHER_LENGTHS]


def f32() -> list[float]:
    return [forward("softmax", shape, torch.float32) for shape in ROW_SET]


def training() -> list[float]:
    shapes = [*ROW_SET[:4], (1024, 50257), (512, 151936)]
    return [backward(name, shape) for name in PEERS for shape in shapes]


PARTS = {part.__name__: part for part in (row_set, lengths, f32, training)}

if __name__ == "__main__":
    for chosen in chosen_parts(PARTS):
        summarize(chosen, PARTS[chosen]())
