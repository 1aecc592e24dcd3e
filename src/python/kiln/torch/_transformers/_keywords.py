"""A model hands its attention function whatever keywords it was given, needed or not."""

from typing import Any

from kiln._errors import ArgumentError
from kiln.torch._transformers._models import NAME, Traits

# These change the result, and the kernel has no parameter for them.
_UNSUPPORTED = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "head_mask": "head masks",
    "layer_head_mask": "head masks",
    "block_table": "paged caches",
    "indices": "keys that an indexer selects",
    "block_indices": "keys that an indexer selects",
}

# What tokenizers, Trainer and `generate` give to any model, for its other parts.
_HARMLESS = frozenset(
    {
        "cache",
        "cache_position",
        "ignore_index",
        "input_ids",
        "is_first_iteration",
        "labels",
        "length",
        "logits_to_keep",
        "mm_token_type_ids",
        "num_items_in_batch",
        "offset_mapping",
        "output_hidden_states",
        "output_router_logits",
        "overflow_to_sample_mapping",
        "past_key_values",
        "position_embeddings",
        # The mask has the documents that it marks.
        "position_ids",
        "return_dict",
        "return_loss",
        "shift_labels",
        "special_tokens_mask",
        "token_type_ids",
        "use_cache",
    }
)


def require_harmless(keywords: dict[str, Any], traits: Traits | None) -> None:
    for name, value in keywords.items():
        if value is None:
            continue
        is_paged = name == "cache" and "Paged" in type(value).__name__
        feature = "paged caches" if is_paged else _UNSUPPORTED.get(name)
        if feature is not None:
            raise ArgumentError(f"{NAME} does not support {feature} (argument '{name}')")
        is_used = traits is not None and name in traits.used
        is_passed_along = name in _HARMLESS or (traits is not None and name in traits.inputs)
        if is_used or not is_passed_along:
            raise ArgumentError(
                f"{NAME} does not know the argument '{name}', which could change the result; "
                'leave it out, or use "eager"'
            )
