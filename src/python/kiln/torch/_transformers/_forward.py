"""The attention function that transformers calls."""

from typing import Any

import torch
from torch import Tensor

from kiln._errors import ArgumentError
from kiln.torch._attend import attend, dropout_of, require_tensor
from kiln.torch._operator import Operator, Rules
from kiln.torch._scalars import integer
from kiln.torch._transformers._keywords import require_harmless
from kiln.torch._transformers._models import NAME, traits_of

# How many columns of the weights one call gives.
_COLUMNS = 64


def _find_documents(offsets: Tensor, name: str, tokens: int) -> Tensor:
    ends = offsets.tolist()
    if ends[:1] != [0] or ends[-1] != tokens or ends != sorted(ends):
        raise ArgumentError(
            f"{NAME}: argument '{name}' must rise from 0 to the {tokens} tokens, but is {ends}"
        )
    indices = torch.arange(tokens, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), indices, right=True)


_documents = Operator(
    NAME,
    "documents",
    "(Tensor offsets, str name, SymInt tokens) -> Tensor",
    _find_documents,
    Rules(
        empty=lambda offsets, name, tokens: offsets.new_empty(tokens, dtype=torch.int64),
        reads_on_host=True,
    ),
)


def _offsets(name: str, given: Any, device: torch.device) -> Tensor:
    require_tensor(NAME, name, given, "documents + 1")
    if given.dtype == torch.int64:
        # Clamped, so that an offset out of range does not wrap into it.
        given = given.clamp(-1, torch.iinfo(torch.int32).max).int()
    offsets: Tensor = given.to(device)
    return offsets


def _same_document(q: Tensor, k: Tensor, q_offsets: Tensor, k_offsets: Tensor) -> Tensor:
    if len(q_offsets) != len(k_offsets):
        raise ArgumentError(f"{NAME}: 'cu_seq_lens_q' and 'cu_seq_lens_k' differ in length")
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    rows = _documents(q_offsets, "cu_seq_lens_q", batch * queries).view(batch, 1, queries, 1)
    columns = _documents(k_offsets, "cu_seq_lens_k", batch * keys).view(batch, 1, 1, keys)
    same: Tensor = rows == columns
    return same


def _attended(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """[batch, queries, heads, dim]. Offsets count through the whole batch."""
    batch = q.shape[0]
    if "q_offsets" not in options or batch == 1:
        return attend(NAME, q, k, v, heads_last=True, **options)[0]
    joined = [x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for x in (q, k, v)]
    o, _ = attend(NAME, *joined, heads_last=True, **options)
    return o.view(batch, q.shape[2], *o.shape[2:])


def _weights(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """Before dropout. The kernel stores none, but gives them when the values are an identity."""
    keys = torch.arange(k.shape[2], device=k.device)[:, None]
    parts = []
    for start in range(0, k.shape[2], _COLUMNS):
        identity = (keys == torch.arange(start, start + _COLUMNS, device=k.device)).to(k.dtype)
        v = identity.expand(*k.shape[:2], -1, -1)
        parts.append(_attended(q, k, v, options | {"dropout": None}))
    return torch.cat(parts, dim=3)[..., : k.shape[2]].transpose(1, 2)


def forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    seq_idx: Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    traits = traits_of(getattr(module, "config", None))
    require_harmless(others, traits)
    if query.dtype != value.dtype or key.dtype != value.dtype:
        # Under autocast, a rotary embedding leaves the query and the key wider than the value.
        query, key = query.to(value.dtype), key.to(value.dtype)
    options: dict[str, Any] = {
        "bias": position_bias,
        "scale": scaling,
        "softcap": softcap,
        "dropout": dropout_of(NAME, "dropout", dropout),
        "deterministic": deterministic,
        "causal": False,
    }
    if attention_mask is not None:
        # A mask says all that `is_causal` and `sliding_window` do.
        attention_mask = attention_mask[..., : key.shape[2]]
        if attention_mask.dtype == torch.bool:
            options["mask"] = attention_mask
        else:
            options["bias"] = (
                attention_mask if position_bias is None else position_bias + attention_mask
            )
    else:
        if is_causal is None:
            # A layer that does not say has been given every causal mask.
            is_causal = getattr(module, "is_causal", traits is None)
        options["causal"] = is_causal and query.shape[2] > 1
        # Some encoders name a window and then, under "eager" too, do not use it.
        if sliding_window is not None and (is_causal or traits is None):
            reach = integer(NAME, "sliding_window", sliding_window) - 1
            if reach + 1 < key.shape[2]:
                options |= {"window_left": reach, "window_right": reach}

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        q_offsets = _offsets("cu_seq_lens_q", cu_seq_lens_q, query.device)
        k_offsets = _offsets("cu_seq_lens_k", cu_seq_lens_k, query.device)
        if attention_mask is None and position_bias is None:
            options |= {"q_offsets": q_offsets, "k_offsets": k_offsets}
            options |= {"max_q_len": max_length_q, "max_k_len": max_length_k}
        else:
            # The kernel takes no mask or bias beside offsets.
            same = _same_document(query, key, q_offsets, k_offsets)
            options["mask"] = same & options["mask"] if "mask" in options else same
    elif seq_idx is not None:
        documents = seq_idx.to(query.device)
        if documents.shape != (query.shape[0], query.shape[2]) or key.shape[2] != query.shape[2]:
            raise ArgumentError(f"{NAME}: argument 'seq_idx' needs 'cu_seq_lens_q' and '_k' here")
        same = documents[:, None, :, None] == documents[:, None, None, :]
        options["mask"] = same & options["mask"] if "mask" in options else same
    o = _attended(query, key, value, options)
    return o, _weights(query, key, options) if output_attentions else None
