"""Times kiln.torch.flex_attention beside compiled FlexAttention on a GPU, after checking results.

usage: python tools/bench/flex.py [variants] [new_documents] [dense_mask] [first_call]

Both run the same Python functions. Kiln's times always hold its search for the tiles to skip, and
torch's hold its block mask only in new_documents.
"""

import itertools
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from results import record
from timing import check, cpu_seconds, race, randn, report, summarize
from torch import Tensor
from torch.nn.attention import flex_attention as torchs

import kiln.torch

BATCH, HEADS, LENGTH = 2, 16, 8192
DIMS = (128, 64)
DEVICE = "cuda"
CACHES = ("KILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class Variant(NamedTuple):
    name: str
    mask_mod: Callable[..., Tensor]
    score_mod: Callable[..., Tensor] | None = None
    learned: tuple[Tensor, ...] = ()


def causal(_b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return i >= j


def document_ids() -> Tensor:
    """Each row has documents of an eighth to a quarter of its length."""
    ends = torch.randint(LENGTH // 8, LENGTH // 4, (BATCH, 8)).cumsum(1)
    ids = (torch.arange(LENGTH)[:, None] >= ends[:, None]).sum(2)
    return ids.to(DEVICE, torch.int32)


def documents(ids: Tensor) -> Callable[..., Tensor]:
    return lambda b, _h, i, j: (ids[b, i] == ids[b, j]) & (i >= j)


def neighbourhood(width: int, reach: int) -> Callable[..., Tensor]:
    """The tokens are the rows of an image, and a window stays inside it."""

    def is_near(centre: Tensor, other: Tensor, size: int) -> Tensor:
        return (centre.clamp(reach, size - 1 - reach) - other).abs() <= reach

    return lambda _b, _h, i, j: (
        is_near(i // width, j // width, LENGTH // width) & is_near(i % width, j % width, width)
    )


def all_variants() -> Iterator[Variant]:
    window, reach, cap = LENGTH // 8, 128, 30.0
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1, device=DEVICE) / HEADS)
    table = torch.randn(HEADS, reach + 1, device=DEVICE, requires_grad=True)

    def relative(score: Tensor, _b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + table[h, (i - j).clamp(0, reach)]

    yield Variant("causal", causal)
    yield Variant("window", lambda _b, _h, i, j: (i >= j) & (i - j <= window))
    yield Variant("prefix-LM", lambda _b, _h, i, j: (i >= j) | (j < window))
    yield Variant("documents", documents(document_ids()))
    yield Variant("ALiBi", causal, lambda s, _b, h, i, j: s + slopes[h] * (j - i))
    yield Variant("softcap", causal, lambda s, _b, _h, _i, _j: cap * torch.tanh(s / cap))
    yield Variant("neighbourhood", neighbourhood(math.isqrt(2 * LENGTH), 6))
    yield Variant("relative bias", causal, relative, (table,))


def inputs(dim: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (randn((BATCH, HEADS, LENGTH, dim)).requires_grad_() for _ in range(3))
    return q, k, v


def block_mask(create: Any, mask_mod: Callable[..., Tensor]) -> Any:
    return create(mask_mod, BATCH, None, LENGTH, LENGTH, DEVICE)


def compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=False, fullgraph=True)


def flop_of(mask: Any, dim: int) -> float:
    """A forward pass's, over the blocks that torch computes."""
    return 4 * BATCH * HEADS * LENGTH**2 * dim * (1 - float(mask.sparsity()) / 100)


def compare(variant: Variant, dim: int) -> tuple[float, float]:
    """The speeds of the forward and the backward pass."""
    torch.compiler.reset()
    qkv = inputs(dim)
    leaves, d_o = [*qkv, *variant.learned], torch.randn_like(qkv[0])
    own = block_mask(kiln.torch.create_block_mask, variant.mask_mod)
    mask, peer = (
        block_mask(torchs.create_block_mask, variant.mask_mod),
        compiled(torchs.flex_attention),
    )
    # With a table, Inductor's default pipelines need more shared memory than an H100 has.
    options = {("fwd" if dim == 64 else "bwd") + "_num_stages": 2} if variant.learned else None
    forwards: tuple[Callable[[], Tensor], Callable[[], Tensor]] = (
        lambda: kiln.torch.flex_attention(*qkv, variant.score_mod, own),
        lambda: peer(*qkv, variant.score_mod, mask, kernel_options=options),
    )

    def backward_of(o: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: torch.autograd.grad(o, leaves, d_o, retain_graph=True)

    ours, theirs = (forward() for forward in forwards)
    backwards = backward_of(ours), backward_of(theirs)
    for pair in zip((ours, *backwards[0]()), (theirs, *backwards[1]()), strict=True):
        check(*pair)
    # Flex takes seconds for the gradient of a table.
    rounds = 1 if variant.learned else 5
    name, flop = f"flex {variant.name}, dim {dim}", flop_of(mask, dim)
    return (
        report(f"{name}, forward", "Flex", race(*forwards), flop),
        report(f"{name}, backward", "Flex", race(*backwards, rounds=rounds), 2.5 * flop),
    )


def variants() -> None:
    # Otherwise a compiled backward pass cannot be run twice.
    with torch._functorch.config.patch(donated_buffer=False):
        ratios = [compare(variant, dim) for dim in DIMS for variant in all_variants()]
    summarize("flex forward", [forward for forward, _ in ratios])
    summarize("flex backward", [backward for _, backward in ratios])


@torch.no_grad()
def new_documents() -> None:
    torch.compiler.reset()
    qkv, batches = inputs(DIMS[0]), [document_ids() for _ in range(4)]

    def calls(attend: Any, create: Any) -> Callable[[], Any]:
        ids = itertools.cycle(batches)
        return lambda: attend(*qkv, None, block_mask(create, documents(next(ids))))

    ours = calls(kiln.torch.flex_attention, kiln.torch.create_block_mask)
    peer = calls(compiled(torchs.flex_attention), compiled(torchs.create_block_mask))
    for _ in batches:
        check(ours(), peer())
    flop = flop_of(block_mask(torchs.create_block_mask, documents(batches[0])), DIMS[0])
    report("flex new documents, with the mask", "Flex", race(ours, peer), flop)


@torch.no_grad()
def dense_mask() -> None:
    """Kiln gets the documents as a tensor of bools, and torch as a function."""
    torch.compiler.reset()
    (q, k, v), mask_mod = inputs(DIMS[0]), documents(document_ids())
    dense = torchs.create_mask(mask_mod, BATCH, 1, LENGTH, LENGTH, DEVICE)
    mask, peer = block_mask(torchs.create_block_mask, mask_mod), compiled(torchs.flex_attention)
    runs = lambda: kiln.torch.attention(q, k, v, mask=dense), lambda: peer(q, k, v, None, mask)
    check(runs[0](), runs[1]())
    report("documents as a dense mask", "Flex", race(*runs), flop_of(mask, DIMS[0]))


def first_step(attend: Any, create: Any) -> None:
    qkv = inputs(DIMS[0])
    slopes, ids = torch.rand(HEADS, device=DEVICE), document_ids()

    def step() -> None:
        mask = block_mask(create, documents(ids))
        o = attend()(*qkv, lambda s, _b, h, i, j: s + slopes[h] * (j - i), mask)
        torch.autograd.grad(o.sum(), qkv)[0].sum().item()

    print(cpu_seconds(step))


def first_call() -> None:
    """Forward and backward, each side in a new process with empty caches."""

    def seconds(side: str) -> float:
        with tempfile.TemporaryDirectory() as empty:
            settings = os.environ | {name: f"{empty}/{name}" for name in CACHES}
            printed = subprocess.check_output([sys.executable, __file__, side], env=settings)
        return float(printed.split()[-1])

    ours, theirs = map(seconds, SIDES)
    print(f"flex first call: {ours:.2f} s, Flex {theirs:.2f} s, {ours / theirs:.2f} of it")
    record("flex first call", "Flex", ours, theirs)


SIDES: dict[str, Callable[[], None]] = {
    "first_of_kiln": lambda: first_step(
        lambda: kiln.torch.flex_attention, kiln.torch.create_block_mask
    ),
    "first_of_torch": lambda: first_step(
        lambda: compiled(torchs.flex_attention), torchs.create_block_mask
    ),
}
PARTS: dict[str, Callable[[], None]] = {
    part.__name__: part for part in (variants, new_documents, dense_mask, first_call)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {*PARTS, *SIDES}:
        raise SystemExit(f"unknown part {unknown.pop()!r}\n{__doc__}")
    print(torch.cuda.get_device_name(), flush=True)
    torch.manual_seed(0)
    for chosen in sys.argv[1:] or PARTS:
        (PARTS | SIDES)[chosen]()
