"""Makes attn_implementation="kiln" work in Hugging Face transformers."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kiln._errors import ArgumentError
from kiln._imports import when_imported
from kiln.torch._attend import attend, dropout_of

_NAME = 'attn_implementation="kiln"'

# What some models pass that would change the result, and that the kernel has no parameter for.
_UNSUPPORTED = {
    "s_aux": "attention sinks",
    "head_mask": "head masks",
    "cache": "paged caches",
    "indices": "keys that an indexer selects",
    "block_indices": "keys that an indexer selects",
}


def _forward(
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
    **others: Any,
) -> tuple[Tensor, None]:
    for name, feature in _UNSUPPORTED.items():
        if others.get(name) is not None:
            raise ArgumentError(f"{_NAME} does not support {feature} (argument '{name}')")

    mask, bias = None, position_bias
    if attention_mask is not None:
        attention_mask = attention_mask[..., : key.shape[2]]
        if attention_mask.dtype == torch.bool:
            mask = attention_mask
        else:
            bias = attention_mask if bias is None else bias + attention_mask
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # Under autocast, a rotary embedding leaves the query and the key wider than the value.
    query, key = query.to(value.dtype), key.to(value.dtype)
    # transformers leaves the mask out when one query sees every key, or top-left causal is right.
    causal = is_causal and attention_mask is None and query.shape[2] > 1
    o, _ = attend(
        _NAME,
        query,
        key,
        value,
        heads_last=True,
        bias=bias,
        mask=mask,
        scale=scaling,
        softcap=softcap,
        dropout=dropout_of(_NAME, "dropout", dropout),
        causal=causal,
        top_left=True,
    )
    return o, None


def _require_support(model: Any) -> None:
    """Kiln asks for SDPA's masks. Other models misread those, and would see future tokens."""
    classes: tuple[Any, ...] = type(model).__mro__
    # This test reads a class's source, and can be trusted only on transformers' own.
    has_own_attention = any(
        not c._can_set_attn_implementation()
        for c in classes
        if c.__module__.startswith("transformers.models.")
        and hasattr(c, "_can_set_attn_implementation")
    )
    if has_own_attention or not model._supports_sdpa:
        why = "has attention code of its own" if has_own_attention else 'does not support "sdpa"'
        raise ArgumentError(
            f'{_NAME} cannot run {type(model).__name__}, which {why}; use "eager" for it'
        )


def _add_attention(modeling: ModuleType) -> None:
    # An old transformers lacks these, and must still import.
    if hasattr(modeling, "AttentionInterface"):
        modeling.AttentionInterface.register("kiln", _forward)
    choose = getattr(modeling.PreTrainedModel, "get_correct_attn_implementation", None)
    if choose is None:
        return

    # transformers checks a model against its own implementations alone, and has no hook for others.
    @functools.wraps(choose)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = choose(model, *args, **kwargs)
        if chosen == "kiln":
            _require_support(model)
        return chosen

    modeling.PreTrainedModel.get_correct_attn_implementation = checked


def _add_mask(masking: ModuleType) -> None:
    masking.AttentionMaskInterface.register("kiln", masking.sdpa_mask)


def register() -> None:
    """Takes effect when transformers loads, which takes seconds that others should not pay."""
    when_imported("transformers.modeling_utils", _add_attention)
    when_imported("transformers.masking_utils", _add_mask)
