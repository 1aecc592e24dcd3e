"""Attention on keys and values in FP8, with FlashAttention-3's descales. It has no gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import kiln
from kiln._errors import ArgumentError
from kiln.torch._attend import converted, refuse_gradient, with_positive_scale, with_rank
from kiln.torch._scalars import real

Descale = Tensor | float | None

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_REFUSED = {"dropout": "dropout", "block_groups": "a block layout"}
_BACKWARD_ONLY = ("deterministic", "max_k_len")


class Descales(NamedTuple):
    q: Descale = None
    k: Descale = None
    v: Descale = None


def is_fp8(x: Tensor) -> bool:
    return x.dtype in _FP8


def check_dtypes(caller: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    if not is_fp8(k) or v.dtype != k.dtype or q.dtype not in (k.dtype, torch.half, torch.bfloat16):
        raise ArgumentError(
            f"{caller}: keys and values must have one FP8 dtype, and queries that or 16 bits, "
            f"but the queries are {q.dtype}, the keys {k.dtype} and the values {v.dtype}"
        )


def scales_of(
    caller: str, descales: Descales, sequences: int, kv_heads: int, device: torch.device
) -> dict[str, Tensor]:
    """The kernels' arguments for those that are given, as [sequences, kv_heads]."""
    scales = {}
    for letter, given in zip("qkv", descales, strict=True):
        name = f"{letter}_descale"
        if given is None:
            continue
        refuse_gradient(caller, name, given)
        if isinstance(given, Tensor):
            scale = with_rank(given, 2)
        else:
            scale = torch.full((1, 1), real(caller, name, given), dtype=torch.float, device=device)
        rows, columns, *more = scale.shape
        fits = not more and rows in (1, sequences) and columns in (1, kv_heads)
        if not fits or scale.dtype != torch.float32 or scale.device != device:
            raise ArgumentError(
                f"{caller}: argument '{name}' must be float32 on {device}, and broadcast to "
                f"[{sequences}, {kv_heads}], but is {scale.dtype} {list(scale.shape)} on "
                f"{scale.device}"
            )
        scales[f"{letter}_scale"] = scale.expand(sequences, kv_heads)
    return scales


def result_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if is_fp8(q) else q.dtype


def attend_in_fp8(
    caller: str,
    qkv: tuple[Tensor, Tensor, Tensor],
    descales: Descales,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """As `attend`."""
    q, k, v = qkv
    check_dtypes(caller, q, k, v)
    named = {name: converted(caller, name, x) for name, x in options.items() if x is not None}
    for name, value in (*zip("qkv", qkv, strict=True), *named.items()):
        refuse_gradient(caller, name, value)
        if name in _REFUSED:
            raise ArgumentError(f"{caller}: {_REFUSED[name]} cannot be combined with FP8")
    for name in _BACKWARD_ONLY:
        named.pop(name, None)
    if "sinks" in named:
        named["sinks"] = named["sinks"][0]
    batch, heads, length, _ = q.shape
    sequences = named["q_offsets"].shape[0] - 1 if "q_offsets" in named else batch
    named |= scales_of(caller, descales, sequences, k.shape[1], q.device)
    heads_last = named.pop("heads_last", False)
    outer = (batch, length, heads) if heads_last else (batch, heads, length)
    o = q.new_empty((*outer, v.shape[3]), dtype=result_dtype(q))
    lse = q.new_empty((batch, heads, length), dtype=torch.float32)
    q = with_positive_scale(q, named)
    kiln.kernel("fp8_attention")(q, k, v, o.transpose(1, 2) if heads_last else o, lse, **named)
    return o, lse
