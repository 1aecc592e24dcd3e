"""Times attention as a server calls it, and in FP8, after checking each result against its peer.

usage: python tools/bench/decoding.py [PART...]
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from timing import Run, check, chosen_parts, race, randn, report, summarize
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import kiln


class Case(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int = 128
    page: int = 0

    def __str__(self) -> str:
        sizes = f"{self.batch} x {self.heads}/{self.kv_heads} x {self.queries} on {self.keys}"
        return f"{sizes}, {self.dim}" + f", pages of {self.page}" * (self.page > 0)

    def flop(self) -> int:
        return 4 * self.batch * self.heads * self.queries * self.keys * self.dim

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        k, v = randn((2, self.batch, self.kv_heads, self.keys, self.dim))
        return randn((self.batch, self.heads, self.queries, self.dim)), k, v

    def cached(self, k: Tensor, v: Tensor) -> dict[str, Tensor]:
        """The kernel's arguments for those keys. Pages lie in a random order."""
        if self.page == 0:
            return {"k": k, "v": v}
        order = torch.randperm(self.batch * self.keys // self.page, device=k.device)
        shape = -1, self.page, self.kv_heads, self.dim
        k, v = (x.transpose(1, 2).reshape(shape)[order].transpose(1, 2) for x in (k, v))
        lengths = torch.full((self.batch,), self.keys, dtype=torch.int32, device=k.device)
        table = order.argsort().view(self.batch, -1).int()
        return {"k": k, "v": v, "pages": table, "k_lengths": lengths}


DECODING_SET = [
    Case(16, 32, 8, 1, 8192),
    Case(64, 32, 8, 1, 1024),
    Case(1, 32, 8, 1, 2048),
    Case(32, 14, 2, 1, 4096, 64),
    Case(16, 32, 32, 1, 2048, 80),
    Case(8, 32, 8, 16, 8192),
    Case(16, 32, 8, 1, 8192, page=16),
    Case(2, 32, 8, 2048, 8192, page=16),
]
OTHER_SHAPES = [
    Case(1, 32, 8, 1, 131072),
    Case(19, 28, 4, 1, 5000),
    Case(4, 16, 1, 1, 16384, 256),
    Case(3, 40, 8, 5, 12288, page=64),
    Case(1, 32, 8, 64, 32768),
    Case(1, 32, 8, 256, 16384),
    Case(5, 32, 8, 128, 8192, page=256),
]


def bound(kernel: Any, o: Tensor, **arguments: Any) -> Run:
    kernel(o=o, **arguments)
    return lambda: kernel(o=o, **arguments)


def beside_cudnn(case: Case) -> float:
    q, k, v = case.inputs()
    o = torch.empty_like(q)
    ours = bound(kiln.kernel("attention"), o, q=q, **case.cached(k, v))

    def peer() -> Tensor:
        return scaled_dot_product_attention(q, k, v, enable_gqa=True)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        check(o, peer())
        return report(str(case), "cuDNN", race(ours, peer, rounds=3), case.flop())


def decoding_set() -> None:
    summarize("The decoding set", [beside_cudnn(case) for case in DECODING_SET])


def other_shapes() -> None:
    summarize("Other shapes", [beside_cudnn(case) for case in OTHER_SHAPES])


def ragged() -> None:
    """One sequence has half of the keys. The peer has as many, in sequences of one length."""
    case, attention = Case(32, 32, 8, 1, 32768), kiln.kernel("attention")
    q, k, v = case.inputs()
    runs, o = [], torch.empty_like(q)
    for counts in ([1984] * 32, [31744] + [1024] * 31):
        lengths = torch.tensor(counts, dtype=torch.int32, device=q.device)
        runs.append(bound(attention, o, q=q, k=k, v=v, k_lengths=lengths))
    long = k[:1, :, :31744], v[:1, :, :31744]
    check(o[:1], scaled_dot_product_attention(q[:1], *long, enable_gqa=True))
    times = race(runs[1], runs[0], rounds=3)
    report("1 sequence of 31744 and 31 of 1024", "32 of 1984", times, case.flop() * 1984 / 32768)


def beside_bf16(case: Case, has_fp8_queries: bool) -> None:
    """The peer has the same values, which bf16 holds exactly."""
    q, k, v = ((x * 16).to(torch.float8_e4m3fn).bfloat16() / 16 for x in case.inputs())
    wide, o, theirs = case.cached(k, v) | {"q": q}, torch.empty_like(q), torch.empty_like(q)
    narrow, scale = wide.copy(), torch.full((1, case.kv_heads), 1 / 16, device=q.device)
    for name in "qkv" if has_fp8_queries else "kv":
        narrow |= {name: (wide[name] * 16).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    ours = bound(kiln.kernel("fp8_attention"), o, **narrow)
    peer = bound(kiln.kernel("attention"), theirs, **wide)
    error = float((o - theirs).float().norm() / theirs.float().norm())
    # Rounding each weight to FP8 errs by 2.7%.
    if not error < (0.04 if has_fp8_queries else 0.01):
        raise ArithmeticError(f"wrong result: the relative error is {error}")
    name = f"{'FP8' if has_fp8_queries else 'FP8 cache'}, {case}"
    report(name, "bf16", race(ours, peer, rounds=3), case.flop())
    print(f"  relative error {error:.2e}", flush=True)


def fp8_cache() -> None:
    for case in (DECODING_SET[0], *DECODING_SET[5:]):
        beside_bf16(case, has_fp8_queries=False)


def fp8_forward() -> None:
    for case in (Case(1, 16, 16, 16384, 16384), Case(4, 8, 8, 4096, 4096, 256)):
        beside_bf16(case, has_fp8_queries=True)


PARTS: dict[str, Callable[[], None]] = {
    part.__name__: part for part in (decoding_set, other_shapes, ragged, fp8_cache, fp8_forward)
}

if __name__ == "__main__":
    for chosen in chosen_parts(PARTS):
        PARTS[chosen]()
