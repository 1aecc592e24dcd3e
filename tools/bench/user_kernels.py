"""Times kernels as a Triton user first writes them, in kernels/, beside their peers on a GPU.

usage: python tools/bench/user_kernels.py [PART...]
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timing import Run, check, chosen_parts, race, randn, report
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kiln

TOKENS, WIDTH, HIDDEN, VOCABULARY = 8192, 4096, 14336, 128256


def load(file: str, name: str | None = None) -> Callable[..., object]:
    return kiln.load(Path(__file__).parent / "kernels" / f"{file}.kiln", name)


def compare(
    name: str,
    ours: Run,
    result: torch.Tensor,
    peer: str,
    theirs: Callable[[], Any],
    flop: float = 0,
) -> None:
    ours()
    check(result, theirs())
    report(name, peer, race(ours, theirs), flop)


def flash() -> None:
    kernel, shape = load("flash"), (4, 32, 4096, 128)
    q, k, v, o = (randn(shape) for _ in range(4))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        compare(
            "flash",
            lambda: kernel(q, k, v, o, 128**-0.5),
            o,
            "cuDNN",
            lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
            2 * math.prod(shape) * shape[2],
        )


def linear() -> None:
    kernel = load("linear")
    x, w, y = randn((TOKENS, WIDTH)), randn((HIDDEN, WIDTH)), randn((TOKENS, HIDDEN))
    flop = 2 * TOKENS * WIDTH * HIDDEN
    compare("linear", lambda: kernel(x, w, y), y, "cuBLAS", lambda: x @ w.T, flop)


def doc_attention() -> None:
    kernel = load("doc_attention")
    q, k, v, o = (randn((2, 32, TOKENS, 128)) for _ in range(4))
    lengths = torch.randint(1000, 2000, (2, 9), generator=torch.Generator().manual_seed(0))
    doc = (torch.arange(TOKENS)[:, None] >= lengths.cumsum(1)[:, None]).sum(2).int().cuda()
    mask = create_block_mask(
        lambda b, _h, i, j: (i >= j) & (doc[b, i] == doc[b, j]), 2, None, TOKENS, TOKENS
    )
    compiled: Any = torch.compile(flex_attention)
    compare(
        "doc_attention",
        lambda: kernel(q, k, v, doc, o, 128**-0.5),
        o,
        "FlexAttention",
        lambda: compiled(q, k, v, block_mask=mask),
    )


def int4_gemm() -> None:
    kernel = load("int4_gemm")
    x, y, scales = randn((16, WIDTH)), randn((16, HIDDEN)), randn((WIDTH // 128, HIDDEN))
    packed = torch.randint(-(2**31), 2**31, (WIDTH // 8, HIDDEN), dtype=torch.int32, device="cuda")
    shifts = torch.arange(0, 32, 4, device="cuda")[:, None]
    nibbles = (packed[:, None] >> shifts & 15).reshape(WIDTH, HIDDEN)
    w = (nibbles - 8).bfloat16() * scales.repeat_interleave(128, 0)
    flop = 2 * 16 * WIDTH * HIDDEN
    compare("int4_gemm", lambda: kernel(x, packed, scales, y), y, "cuBLAS", lambda: x @ w, flop)


def transpose() -> None:
    kernel = load("transpose")
    x, y = randn((TOKENS, HIDDEN)), randn((HIDDEN, TOKENS))
    compiled = torch.compile(lambda x: x.T.contiguous())
    compare("transpose", lambda: kernel(x, y), y, "torch.compile", lambda: compiled(x))


def embedding_backward() -> None:
    kernel = load("embedding_backward")
    dy, ids = randn((16384, WIDTH)), torch.randint(VOCABULARY, (16384,), device="cuda")
    ours, theirs = torch.zeros((2, VOCABULARY, WIDTH), device="cuda").unbind()
    compiled = torch.compile(lambda dw, dy, ids: dw.index_add_(0, ids, dy.float()))
    theirs = theirs.clone()
    compare(
        "embedding_backward",
        lambda: kernel(dy, ids, ours),
        ours,
        "torch.compile",
        lambda: compiled(theirs, dy, ids),
    )


def cross_entropy() -> None:
    kernel = load("cross_entropy")
    logits, target = randn((4096, VOCABULARY)), torch.randint(VOCABULARY, (4096,), device="cuda")
    x, loss = logits.clone(), torch.empty(4096, device="cuda")
    total = torch.compile(lambda x: functional.cross_entropy(x.float(), target, reduction="sum"))
    logits.requires_grad_()
    compare(
        "cross_entropy, with its gradient",
        lambda: kernel(x, target, loss, 1.0),
        x,
        "torch.compile",
        lambda: torch.autograd.grad(total(logits), logits)[0],
    )


def swiglu() -> None:
    kernel = load("swiglu", "forward")
    a, b, y = (randn((TOKENS, HIDDEN)) for _ in range(3))
    compiled = torch.compile(lambda a, b: functional.silu(a) * b)
    compare("swiglu", lambda: kernel(a, b, y), y, "torch.compile", lambda: compiled(a, b))


PARTS: dict[str, Callable[[], None]] = {
    part.__name__: part
    for part in (
        *(flash, linear, doc_attention, int4_gemm),
        *(transpose, embedding_backward, cross_entropy, swiglu),
    )
}

if __name__ == "__main__":
    for chosen in chosen_parts(PARTS):
        PARTS[chosen]()
