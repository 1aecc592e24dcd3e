"""Continuous batching: the requests lie end to end, and their keys come from a paged cache."""

import functools
from types import ModuleType
from typing import Any

from torch import Tensor

from kiln._errors import ArgumentError
from kiln.torch._kv_append import append
from kiln.torch._transformers._models import IMPLEMENTATIONS, NAME

Keywords = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"


def is_batched(keywords: Keywords) -> bool:
    return keywords.get("write_index") is not None


def require_usual_mask(mask: Any) -> None:
    """Offsets replace the masks that transformers makes, which are the same for all heads."""
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] != 1:
        raise ArgumentError(
            f"{NAME} cannot batch continuously through a layer that makes its own mask; "
            "use `generate`"
        )


def _kinds(config: Any) -> list[str]:
    usual = _SLIDING if getattr(config, "sliding_window", None) else _FULL
    return getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers


def _for_kind(value: Any, kind: str) -> Any:
    return value[kind] if isinstance(value, dict) else value


def requests(
    module: Any, key: Tensor, value: Tensor, keywords: Keywords
) -> tuple[Tensor, Tensor, Keywords]:
    """All the keys and values of each request, and the keywords that divide them."""
    # There is no mask to tell the window, and not every layer passes it.
    kind = _kinds(module.config)[module.layer_idx]
    if kind not in (_FULL, _SLIDING):
        raise ArgumentError(f"{NAME} cannot batch continuously through a layer of {kind}")
    window = module.config.sliding_window if kind == _SLIDING else None
    found = {"is_causal": True, "sliding_window": window}
    # In later versions, the model has asked the cache itself.
    if (cache := keywords.get("cache")) is not None:
        indices = keywords["read_index"], keywords["write_index"]
        whole = cache.update(key, value, module.layer_idx, *indices)
        key, value = (x.transpose(0, 1)[None] for x in whole)
        found["cu_seq_lens_k"] = _for_kind(keywords["cu_seq_lens_k"], kind)
        found["max_length_k"] = _for_kind(keywords["max_seqlen_k"], kind)
    return key, value, keywords | found


def appended(
    module: Any, key: Tensor, value: Tensor, keywords: Keywords
) -> tuple[Tensor, Tensor, Keywords]:
    """Adds one token to each request. Gives the pools of pages, and how the kernel reads them."""
    pages = keywords["block_table"]
    if (cache := keywords.get("cache")) is None:
        pools = [keywords["k_cache"], keywords["v_cache"]]
    else:
        group, layer = cache.layer_index_to_group_indices[module.layer_idx]
        pages = pages[group]
        pools = [
            x[layer].unflatten(0, (-1, cache.block_size))
            for x in (cache.key_cache, cache.value_cache)
        ]
    count = key.shape[2]
    before = _for_kind(keywords["cu_seq_lens_k"], _FULL)[: count + 1].diff().int() - 1
    tokens, pages = (key.permute(2, 0, 1, 3), value.permute(2, 0, 1, 3)), pages[:count]
    lengths = append(tokens, (pools[0], pools[1]), before, pages=pages)
    keys, values = (x.transpose(1, 2) for x in pools)
    return keys, values, {"pages": pages, "k_lengths": lengths}


def keep_the_implementation(api: ModuleType) -> None:
    """transformers would change to flash-attention where that is installed, or refuse Kiln."""
    manager = api.ContinuousBatchingManager
    if (switch := getattr(manager, "switch_to_cb_friendly_attn", None)) is None:
        return

    @functools.wraps(switch)
    def kept(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation not in IMPLEMENTATIONS:
            switch(self, model, *args, **kwargs)

    manager.switch_to_cb_friendly_attn = kept


def _with_block_tables(ensure: Any) -> Any:
    @functools.wraps(ensure)
    def ensured(config: Any, batching: Any, *args: Any) -> None:
        if config._attn_implementation not in IMPLEMENTATIONS:
            ensure(config, batching, *args)
        elif set(_kinds(text := config.get_text_config())) != {_FULL} or hasattr(
            text, "kv_lora_rank"
        ):
            batching.max_blocks_per_request = 0

    return ensured


def offer_block_tables(settings: ModuleType) -> None:
    """transformers keeps them for flash-attention."""
    names = vars(settings)
    for name in ("ensure_decode_fast_path_is_available", "ensure_block_table_is_available"):
        if name in names:
            names[name] = _with_block_tables(names[name])
