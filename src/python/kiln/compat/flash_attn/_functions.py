"""flash-attention 2's functions that train. `causal` aligns to the bottom right.

`return_attn_probs` gives (output, log-sum-exp, None): the last is where the original puts a matrix
for its own tests.
"""

from typing import NamedTuple

from torch import Tensor

from kiln._errors import ArgumentError
from kiln.compat import _layouts
from kiln.compat.flash_attn._cache import attend_to_cache, scores_of
from kiln.compat.flash_attn._options import Options, marked_as_original
from kiln.torch import _attend
from kiln.torch._fp8_attention import Descale, Descales, attend_in_fp8, is_fp8

Result = Tensor | tuple[Tensor, Tensor, None]


class Sequences(NamedTuple):
    q_offsets: Tensor
    k_offsets: Tensor
    max_q_len: int
    max_k_len: int


def run(
    caller: str,
    qkv: tuple[Tensor, Tensor, Tensor],
    options: Options,
    returns_lse: bool,
    sequences: Sequences | None = None,
) -> Result:
    packing = {}
    if sequences is not None:
        _attend.require_tensor(caller, "cu_seqlens_q", sequences.q_offsets, "sequences + 1")
        _attend.require_tensor(caller, "cu_seqlens_k", sequences.k_offsets, "sequences + 1")
        packing = dict(zip(Sequences._fields, sequences, strict=True))
    q, k, v = _layouts.heads_first(
        caller, _layouts.VARIABLE if packing else _layouts.BATCHED, q=qkv[0], k=qkv[1], v=qkv[2]
    )
    named = {
        "heads_last": True,
        "dropout": _attend.dropout_of(caller, "dropout_p", options.dropout_p),
        "deterministic": options.deterministic,
        **options.of_scores(),
        **packing,
    }
    if is_fp8(k):
        o, lse = attend_in_fp8(caller, (q, k, v), options.descales, named)
    else:
        o, lse = _attend.attend(caller, q, k, v, **named)
    if packing:
        o, lse = o.squeeze(0), lse.squeeze(0)
    return (o, marked_as_original(lse), None) if returns_lse else o


def _run_paged(
    qkv: tuple[Tensor, Tensor, Tensor],
    options: Options,
    returns_lse: bool,
    sequences: Sequences,
    block_table: Tensor,
) -> Result:
    caller = "flash_attn_varlen_func"
    _attend.require_tensor(caller, "q", qkv[0], "total", "heads", "dim")
    for name, pool in zip("kv", qkv[1:], strict=True):
        _attend.require_tensor(caller, name, pool, "pages", "page_size", "heads", "dim")
    _attend.require_tensor(caller, "block_table", block_table, "sequences", "pages")
    if _attend.dropout_of(caller, "dropout_p", options.dropout_p):
        raise ArgumentError(f"{caller}: 'dropout_p' cannot be combined with 'block_table'")
    for name, tensor in zip("qkv", qkv, strict=True):
        _attend.refuse_gradient(caller, name, tensor)
    o, lse = attend_to_cache(
        qkv[0][None],
        qkv[1],
        qkv[2],
        returns_lse,
        q_offsets=sequences.q_offsets,
        k_offsets=sequences.k_offsets,
        packed_pages=block_table,
        **scores_of(caller, options, qkv, block_table.shape[0]),
    )
    return o[0] if lse is None else (o[0], lse[0], None)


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
    *,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
) -> Result:
    """q, k, v and the result are [batch, length, heads, dim]."""
    given = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    options = Options(*given, descales=Descales(q_descale, k_descale, v_descale))
    return run("flash_attn_func", (q, k, v), options, return_attn_probs)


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
) -> Result:
    """kv is [batch, length, 2, heads, dim]."""
    k, v = _layouts.unpacked("flash_attn_kvpacked_func", _layouts.BATCHED, "kv", kv)
    options = Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return run("flash_attn_kvpacked_func", (q, k, v), options, return_attn_probs)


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
    *,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
) -> Result:
    """qkv is [batch, length, 3, heads, dim]."""
    q, k, v = _layouts.unpacked("flash_attn_qkvpacked_func", _layouts.BATCHED, "qkv", qkv)
    given = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    options = Options(*given, descales=Descales(q_descale, k_descale, v_descale))
    return run("flash_attn_qkvpacked_func", (q, k, v), options, return_attn_probs)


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
    *,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
) -> Result:
    """q, k, v and the result are [total, heads, dim], and the int32 offsets divide them.

    With `block_table`, k and v are [pages, page_size, heads, dim], and there are no gradients.
    """
    given = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    options = Options(*given, descales=Descales(q_descale, k_descale, v_descale))
    sequences = Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:
        return _run_paged((q, k, v), options, return_attn_probs, sequences, block_table)
    return run("flash_attn_varlen_func", (q, k, v), options, return_attn_probs, sequences)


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
) -> Result:
    """kv is [total, 2, heads, dim]."""
    k, v = _layouts.unpacked("flash_attn_varlen_kvpacked_func", _layouts.VARIABLE, "kv", kv)
    options = Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    sequences = Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return run("flash_attn_varlen_kvpacked_func", (q, k, v), options, return_attn_probs, sequences)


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
) -> Result:
    """qkv is [total, 3, heads, dim]."""
    q, k, v = _layouts.unpacked("flash_attn_varlen_qkvpacked_func", _layouts.VARIABLE, "qkv", qkv)
    options = Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    sequences = Sequences(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return run("flash_attn_varlen_qkvpacked_func", (q, k, v), options, return_attn_probs, sequences)
