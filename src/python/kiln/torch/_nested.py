"""Nested tensors, as packed sequences."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kiln._errors import ArgumentError


class _Packed(NamedTuple):
    tokens: Tensor  # [1, heads, total, dim]
    offsets: Tensor
    longest: int | None


def _is_packed(x: Any) -> bool:
    """Whether its values are its sequences, end to end."""
    return x.layout == torch.jagged and x.lengths() is None and x._ragged_idx == x.ndim - 2


def _packed(caller: str, name: str, x: Any) -> _Packed:
    if x.ndim not in (3, 4) or getattr(x, "_ragged_idx", x.ndim - 2) != x.ndim - 2:
        raise ArgumentError(
            f"{caller}: a nested '{name}' must be [batch, heads, length, dim] or "
            "[batch, length, dim], in which only the length varies"
        )
    if _is_packed(x):
        tokens, offsets = x.values(), x.offsets().int()
        # Only if it is known, since working it out waits for the GPU.
        longest = getattr(x, "_maybe_max_seqlen", None)
    else:
        parts = x.unbind()
        lengths = [part.shape[-2] for part in parts]
        tokens, longest = torch.cat(parts, dim=-2), max(lengths)
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=x.device)
    return _Packed(tokens[(None,) * (5 - x.ndim)], offsets, longest)


def attend_nested(
    caller: str, attend: Callable[..., Tensor], query: Any, key: Any, value: Any
) -> Any:
    """`attend` takes packed sequences, and gives [1, total, heads, dim]."""
    q, k, v = (
        _packed(caller, name, x) for name, x in (("query", query), ("key", key), ("value", value))
    )
    # Jagged tensors that share their offsets share a size, and comparing those waits for nothing.
    is_same = _is_packed(key) and _is_packed(value) and key.shape[-2] == value.shape[-2]
    if not is_same and not torch.equal(k.offsets, v.offsets):
        raise ArgumentError(f"{caller}: the sequences of 'key' and 'value' differ in length")
    o = attend(
        q.tokens,
        k.tokens,
        v.tokens,
        q_offsets=q.offsets,
        k_offsets=k.offsets,
        max_q_len=q.longest,
        max_k_len=k.longest,
    ).squeeze(0)
    if query.ndim == 3:
        o = o.squeeze(1)
    if _is_packed(query):
        result = torch.nested.nested_tensor_from_jagged(
            o,
            query.offsets(),
            min_seqlen=getattr(query, "_maybe_min_seqlen", None),
            max_seqlen=q.longest,
        )
    else:
        parts = list(torch.split(o, q.offsets.diff().tolist()))
        result = torch.nested.as_nested_tensor(parts, layout=query.layout)
    return result.transpose(1, 2) if query.ndim == 4 else result
