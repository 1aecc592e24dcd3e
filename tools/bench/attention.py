"""Times attention's forward pass beside its peers on other targets, and its first call.

usage: python tools/bench/attention.py [sm_80] [alibi] [cpu]
"""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from attention_cases import DENSE_SHAPES
from timing import (
    Shape,
    check,
    chosen_parts,
    cpu_seconds,
    race,
    randn,
    report,
    settled_seconds,
    summarize,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import kiln

ALIBI = (4, 32, 2048, 80)
PEERS = {SDPBackend.CUDNN_ATTENTION: "cuDNN", SDPBackend.FLASH_ATTENTION: "FlashAttention-2"}


def against_sdpa(
    name: str, q: torch.Tensor, kv_shape: Shape, causal: bool, backend: SDPBackend
) -> float:
    attention = kiln.kernel("attention")
    k, v, o = randn(kv_shape), randn(kv_shape), torch.full_like(q, math.nan)

    def ours() -> None:
        attention(q, k, v, o, causal=causal)

    def peer() -> torch.Tensor:
        grouped = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)

    with sdpa_kernel(backend):
        ours()
        check(o, peer())
        flop = 4 * q.numel() * kv_shape[2] / (1 + causal)
        return report(name, PEERS[backend], race(ours, peer), flop)


def sm_80() -> None:
    if not os.environ.get("KILN_LOWER_AS"):
        in_new_process("sm_80", KILN_LOWER_AS="sm_80")
        return
    backend = SDPBackend.FLASH_ATTENTION
    ratios = [
        against_sdpa(
            f"as sm_80 {list(shape)}{' causal' * causal}", randn(shape), shape, causal, backend
        )
        for shape in DENSE_SHAPES
        for causal in (False, True)
    ]
    summarize(f"forward against {PEERS[backend]}", ratios)


def alibi_runs() -> Iterator[tuple[str, Callable[[], torch.Tensor]]]:
    _, heads, length, _ = ALIBI
    q, k, v = randn(ALIBI), randn(ALIBI), randn(ALIBI)
    o = torch.empty_like(q)
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    bias = slopes.view(1, heads, 1, 1) * torch.arange(1 - length, 1, device="cuda")
    mask = create_block_mask(lambda _b, _h, i, j: i >= j, None, None, length, length)
    compiled: Any = torch.compile(flex_attention)

    def add_slope(score: torch.Tensor, _b: Any, h: Any, i: Any, j: Any) -> torch.Tensor:
        return torch.addcmul(score, slopes[h], j - i)

    def with_kiln(**options: torch.Tensor) -> Callable[[], torch.Tensor]:
        attention = kiln.kernel("attention")

        def run() -> torch.Tensor:
            attention(q, k, v, o, causal=True, **options)
            return o

        return run

    yield "slopes", with_kiln(slopes=slopes[None])
    yield "FlexAttention", lambda: compiled(q, k, v, score_mod=add_slope, block_mask=mask)
    yield "a [1,H,1,S] bias", with_kiln(bias=bias)


def alibi() -> None:
    """In a process whose caches are empty, so that the first calls are timed too."""
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        with tempfile.TemporaryDirectory() as empty:
            caches = ("KILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
            in_new_process("alibi", **{name: f"{empty}/{name}" for name in caches})
        return
    runs = dict(alibi_runs())
    first = {name: cpu_seconds(lambda run=run: run().cpu()) for name, run in runs.items()}  # type: ignore[misc]
    peer = runs.pop("FlexAttention")
    for name, run in runs.items():
        check(run(), peer())
        report(f"ALiBi as {name}", "Flex", race(run, peer), 2 * math.prod(ALIBI) * ALIBI[2])
    ours, theirs = first["slopes"], first["FlexAttention"]
    print(f"first call: {ours:.2f} s, FlexAttention {theirs:.2f} s, {ours / theirs:.2f} of it")


def on_cpu(dtype: torch.dtype) -> None:
    attention = kiln.kernel("attention")
    q, k, v, o = (torch.randn(1, 12, 1024, 64, dtype=dtype) for _ in range(4))

    def ours() -> None:
        attention(q, k, v, o, causal=True)

    def peer() -> torch.Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=True)

    ours()
    check(o, peer())
    name = f"CPU causal {dtype}, {torch.get_num_threads()} threads"
    report(name, "SDPA", race(ours, peer, settled_seconds, rounds=3), 2 * q.numel() * 1024)


def cpu() -> None:
    on_cpu(torch.float32)
    on_cpu(torch.bfloat16)


def in_new_process(part: str, **settings: str) -> None:
    subprocess.run([sys.executable, __file__, part], env=os.environ | settings, check=True)


PARTS: dict[str, Callable[[], None]] = {part.__name__: part for part in (sm_80, alibi, cpu)}

if __name__ == "__main__":
    for chosen in chosen_parts(PARTS):
        PARTS[chosen]()
