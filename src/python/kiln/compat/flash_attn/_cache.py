"""Attention over a cache of keys and values. It has no gradients, and never waits for a GPU."""

from typing import Any

import torch
from torch import Tensor

import kiln
from kiln._errors import ArgumentError
from kiln.compat import _layouts
from kiln.compat.flash_attn._options import Options, marked_as_original
from kiln.torch._attend import refuse_gradient, require_tensor, with_positive_scale, with_rank
from kiln.torch._fp8_attention import (
    Descale,
    Descales,
    check_dtypes,
    is_fp8,
    result_dtype,
    scales_of,
)
from kiln.torch._kv_append import append
from kiln.torch._scalars import integer, real

_CALLER = "flash_attn_with_kvcache"
_FLOAT32 = torch.finfo(torch.float32)
_CALLERS_NAMES = {
    "k_lengths": "cache_seqlens",
    "k_rows": "cache_batch_idx",
    "k_starts": "cache_leftpad",
    "pages": "block_table",
    "cos": "rotary_cos",
    "sin": "rotary_sin",
    "q_scale": "q_descale",
    "k_scale": "k_descale",
    "v_scale": "v_descale",
}


def scores_of(
    caller: str, options: Options, qkv: tuple[Tensor, Tensor, Tensor], sequences: int
) -> dict[str, Any]:
    """The kernel's options, checked here because it runs only after the cache is written."""
    named, (q, k, _) = options.of_scores(), qkv
    if is_fp8(k):
        check_dtypes(caller, *qkv)
        named |= scales_of(caller, options.descales, sequences, k.shape[2], q.device)
    for name, theirs in (("scale", "softmax_scale"), ("softcap", "softcap")):
        if named[name] is not None:
            refuse_gradient(caller, theirs, named[name])
            named[name] = value = real(caller, theirs, named[name])
            if not abs(value) <= _FLOAT32.max:
                raise ArgumentError(f"{caller}: argument '{theirs}' must be finite, but is {value}")
    if (cap := named["softcap"]) is not None and cap < _FLOAT32.tiny:
        raise ArgumentError(f"{caller}: argument 'softcap' is {cap}, too small for float32")
    for name in ("window_left", "window_right"):
        if named[name] is not None:
            named[name] = min(integer(caller, "window_size", named[name]), 1 << 29)
    if (slopes := named["slopes"]) is not None:
        require_tensor(caller, "alibi_slopes", slopes)
        refuse_gradient(caller, "alibi_slopes", slopes)
        named["slopes"], heads = with_rank(slopes, 2), q.shape[-2]
        rows, *rest = named["slopes"].shape
        fits = (rows == 1 or rows == sequences) and len(rest) == 1 and rest[0] == heads
        if not fits or slopes.dtype != torch.float32 or slopes.device != q.device:
            raise ArgumentError(
                f"{caller}: argument 'alibi_slopes' must be float32 [{heads}] or "
                f"[{sequences}, {heads}] on {q.device}, but is {_described(slopes)}"
            )
    named["causal"] = bool(named["causal"])
    return named


def _described(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)} on {x.device}"


def attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, returns_lse: bool, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """For tensors that have their heads after their tokens."""
    batch, length, heads, _ = q.shape
    o = q.new_empty((batch, length, heads, v.shape[3]), dtype=result_dtype(q))
    lse = q.new_empty((batch, heads, length), dtype=torch.float32) if returns_lse else None
    views = [x.transpose(1, 2) for x in (with_positive_scale(q, options), k, v, o)]
    kiln.kernel("fp8_attention" if is_fp8(k) else "attention")(*views, lse, **options)
    return o, None if lse is None else marked_as_original(lse)


def _lengths(given: int | Tensor | None, q: Tensor, capacity: int, added: int) -> Tensor | None:
    if given is None:
        return None
    if isinstance(given, Tensor):
        return given.expand(q.shape[0]) if given.ndim == 0 else given
    length = integer(_CALLER, "cache_seqlens", given)
    if not 0 <= length <= capacity - added:
        raise ArgumentError(
            f"{_CALLER}: argument 'cache_seqlens' is {length} and {added} keys are new, "
            f"but a sequence of the cache holds from 0 to {capacity}"
        )
    return torch.full((q.shape[0],), length, dtype=torch.int32, device=q.device)


def _check_queries(q: Tensor, k: Tensor, k_cache: Tensor) -> None:
    is_alike = (
        (q.dtype == k.dtype or is_fp8(k_cache))
        and q.device == k.device
        and q.shape[0] == k.shape[0]
    )
    if not is_alike or q.shape[3] != k.shape[3] or k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ArgumentError(
            f"{_CALLER}: 'q' must have the dtype, device, batch and head dim of 'k', and a "
            f"multiple of its heads, but they are {_described(q)} and {_described(k)}"
        )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends to all that they hold.

    The tensors are [batch, length, heads, dim], and with `block_table` the caches are
    [pages, page_size, heads, dim]. The caller advances `cache_seqlens`. A cache in FP8 stands for
    itself times its descale, and new tokens of a wider dtype are divided by that.
    """
    tokens = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
    if k is not None or v is not None:
        tokens |= {"k": k, "v": v}  # type: ignore[dict-item]
    for name, tensor in tokens.items():
        require_tensor(_CALLER, name, tensor, *_layouts.BATCHED, "heads", "dim")
        refuse_gradient(_CALLER, name, tensor)
    refuse_gradient(_CALLER, "rotary_cos", rotary_cos)
    refuse_gradient(_CALLER, "rotary_sin", rotary_sin)
    batch, capacity = q.shape[0], k_cache.shape[1]
    descales = Descales(q_descale, k_descale, v_descale)
    options = Options(
        0, softmax_scale, causal, window_size, softcap, alibi_slopes, descales=descales
    )
    scores = scores_of(_CALLER, options, (q, k_cache, v_cache), batch)
    if block_table is not None:
        require_tensor(_CALLER, "block_table", block_table, "batch", "pages")
        capacity *= block_table.shape[1]
    elif cache_batch_idx is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    lengths = _lengths(cache_seqlens, q, capacity, 0 if k is None else k.shape[1])
    cache = {"pages": block_table, "k_rows": cache_batch_idx, "k_starts": cache_leftpad}
    rotates = rotary_cos is not None or rotary_sin is not None
    if k is None and rotates:
        raise ArgumentError(f"{_CALLER}: 'rotary_cos' and 'rotary_sin' need new keys, in 'k'")
    if k is not None and lengths is None:
        raise ArgumentError(f"{_CALLER}: 'k' needs 'cache_seqlens', which says where it goes")

    try:
        if k is not None:
            _check_queries(q, k, k_cache)
            rotation: dict[str, Any] = {}
            if rotates:
                rotation = {"cos": rotary_cos, "sin": rotary_sin, "q": q}
                q = rotation["rotated_q"] = q.new_empty(q.shape)
                rotation["interleaved"] = bool(rotary_interleaved)
                # Without a band, the original puts every query at the first new position.
                rotation["q_advances"] = bool(causal or max(window_size) >= 0)
            scales = {} if is_fp8(k) else {x: scores.get(x) for x in ("k_scale", "v_scale")}
            lengths = append((k, v), (k_cache, v_cache), lengths, **cache, **rotation, **scales)
        decode = False if num_splits == 1 else None
        o, lse = attend_to_cache(
            q,
            k_cache,
            v_cache,
            return_softmax_lse,
            k_lengths=lengths,
            decode=decode,
            **cache,
            **scores,
        )
    except ArgumentError as error:
        message = str(error)
        for ours, theirs in _CALLERS_NAMES.items():
            message = message.replace(f"'{ours}'", f"'{theirs}'")
        error.args = (message,)
        raise
    return o if lse is None else (o, lse)
