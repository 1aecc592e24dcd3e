"""flash-attention 2's functions. `causal` aligns to the bottom right.

`return_attn_probs` gives (output, log-sum-exp, None): the last is where the original puts a matrix
for its own tests.
"""

import math
from typing import NamedTuple

from torch import Tensor

from kiln._errors import ArgumentError
from kiln.compat import _layouts
from kiln.torch import _attend

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]

_Result = Tensor | tuple[Tensor, Tensor, None]


class _Options(NamedTuple):
    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: Tensor | None
    deterministic: bool


class _Sequences(NamedTuple):
    q_offsets: Tensor
    k_offsets: Tensor
    max_q_len: int
    max_k_len: int


def _run(
    caller: str,
    qkv: tuple[Tensor, Tensor, Tensor],
    options: _Options,
    returns_lse: bool,
    sequences: _Sequences | None = None,
) -> _Result:
    packing = {}
    if sequences is not None:
        _attend.require_tensor(caller, "cu_seqlens_q", sequences.q_offsets, "sequences + 1")
        _attend.require_tensor(caller, "cu_seqlens_k", sequences.k_offsets, "sequences + 1")
        packing = dict(zip(_Sequences._fields, sequences, strict=True))
    q, k, v = _layouts.heads_first(
        caller, _layouts.VARIABLE if packing else _layouts.BATCHED, q=qkv[0], k=qkv[1], v=qkv[2]
    )
    left, right = (None if size < 0 else size for size in options.window_size)
    o, lse = _attend.attend(
        caller,
        q,
        k,
        v,
        heads_last=True,
        slopes=options.alibi_slopes,
        scale=options.softmax_scale,
        softcap=options.softcap if options.softcap > 0 else None,
        window_left=left,
        window_right=right,
        causal=options.causal,
        dropout=_attend.dropout_of(caller, "dropout_p", options.dropout_p),
        deterministic=options.deterministic,
        **packing,
    )
    if packing:
        o, lse = o.squeeze(0), lse.squeeze(0)
    # The original marks a row that sees no key with +inf.
    return (o, lse.masked_fill(lse == -math.inf, math.inf), None) if returns_lse else o


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """q, k, v and the result are [batch, length, heads, dim]."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _run("flash_attn_func", (q, k, v), options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """kv is [batch, length, 2, heads, dim]."""
    k, v = _layouts.unpacked("flash_attn_kvpacked_func", _layouts.BATCHED, "kv", kv)
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _run("flash_attn_kvpacked_func", (q, k, v), options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """qkv is [batch, length, 3, heads, dim]."""
    q, k, v = _layouts.unpacked("flash_attn_qkvpacked_func", _layouts.BATCHED, "qkv", qkv)
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _run("flash_attn_qkvpacked_func", (q, k, v), options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> _Result:
    """q, k, v and the result are [total, heads, dim], and the int32 offsets divide them."""
    if block_table is not None:
        raise ArgumentError("flash_attn_varlen_func: argument 'block_table' is not supported")
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    sequences = _Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _run("flash_attn_varlen_func", (q, k, v), options, return_attn_probs, sequences)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """kv is [total, 2, heads, dim]."""
    k, v = _layouts.unpacked("flash_attn_varlen_kvpacked_func", _layouts.VARIABLE, "kv", kv)
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    sequences = _Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _run("flash_attn_varlen_kvpacked_func", (q, k, v), options, return_attn_probs, sequences)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """qkv is [total, 3, heads, dim]."""
    q, k, v = _layouts.unpacked("flash_attn_varlen_qkvpacked_func", _layouts.VARIABLE, "qkv", qkv)
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    sequences = _Sequences(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _run(
        "flash_attn_varlen_qkvpacked_func", (q, k, v), options, return_attn_probs, sequences
    )
