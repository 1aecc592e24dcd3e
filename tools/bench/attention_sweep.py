"""Times attention forward on shapes that its tiles were not chosen for, beside the fastest peer.

usage: python tools/bench/attention_sweep.py [PEER...]

The peers are cuDNN, FlashAttention-2 and Flex. Flex compiles for each case, which takes minutes.
"""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch
from timing import Run, check, gpu_seconds, race, randn, report, summarize
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import kiln.torch

BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
PEERS = [*BACKENDS, "Flex"]


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    kv_heads: int
    length: int
    dim: int
    causal: bool
    heads_last: bool = False

    def __str__(self) -> str:
        heads = f"{self.heads}" + f"/{self.kv_heads}" * (self.kv_heads != self.heads)
        notes = " causal" * self.causal + " heads last" * self.heads_last
        return f"[{self.batch}, {heads}, {self.length}, {self.dim}]{notes}"

    def tensor(self, heads: int) -> torch.Tensor:
        if self.heads_last:
            return randn((self.batch, self.length, heads, self.dim)).transpose(1, 2)
        return randn((self.batch, heads, self.length, self.dim))


CASES = [
    Case(32, 16, 16, 512, 64, causal=False),
    Case(32, 16, 16, 512, 128, causal=True, heads_last=True),
    Case(16, 20, 20, 777, 96, causal=True),
    Case(12, 16, 16, 1500, 64, causal=False, heads_last=True),
    Case(8, 32, 32, 2048, 80, causal=False),
    Case(8, 8, 8, 2048, 256, causal=True),
    Case(4, 32, 8, 3001, 128, causal=True, heads_last=True),
    Case(4, 24, 24, 4096, 96, causal=False),
    Case(2, 16, 2, 5000, 256, causal=False),
    Case(2, 32, 4, 8191, 80, causal=True, heads_last=True),
    Case(1, 32, 8, 12345, 64, causal=True),
    Case(1, 8, 1, 32768, 128, causal=True),
]


def peer_run(peer: str, case: Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Run:
    grouped = case.heads != case.kv_heads
    if peer in BACKENDS:

        def run() -> torch.Tensor:
            with sdpa_kernel(BACKENDS[peer]):
                return scaled_dot_product_attention(
                    q, k, v, is_causal=case.causal, enable_gqa=grouped
                )

        return run
    torch.compiler.reset()
    mask = None
    if case.causal:
        mask = create_block_mask(lambda _b, _h, i, j: i >= j, None, None, case.length, case.length)
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return functools.partial(compiled, q, k, v, block_mask=mask, enable_gqa=grouped)


def measure(case: Case, peers: list[str]) -> float:
    q, k, v = (case.tensor(heads) for heads in (case.heads, case.kv_heads, case.kv_heads))
    ours = functools.partial(kiln.torch.attention, q, k, v, causal=case.causal)
    runs: dict[str, Any] = {peer: peer_run(peer, case, q, k, v) for peer in peers}
    for run in runs.values():
        check(ours(), run())
    fastest = min(runs, key=lambda peer: gpu_seconds(runs[peer]))
    flop = 4 * q.numel() * case.length / (1 + case.causal)
    return report(f"sweep {case}", fastest, race(ours, runs[fastest], rounds=3), flop)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PEERS):
        raise SystemExit(f"unknown peer {unknown.pop()!r}\n{__doc__}")
    summarize("the sweep", [measure(case, sys.argv[1:] or PEERS) for case in CASES])
