"""The masks that transformers makes for Kiln: the cheapest that a model cannot misread."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kiln._errors import ArgumentError
from kiln.torch._transformers._models import NAME, traits_of


def _mask(masking: Any, *args: Any, **options: Any) -> Any:
    traits = traits_of(options.get("config"))
    if traits is None or traits.needs_eager_masks:
        return masking.eager_mask(*args, **options)
    # No mask then means just what `is_causal` says, with the last query facing the last key.
    queries = options["q_length"] if "q_length" in options else len(options["cache_position"])
    if not traits.is_causal or (queries != 1 and queries != options["kv_length"]):
        options["allow_is_causal_skip"] = False
    if traits.is_causal:
        options["allow_is_bidirectional_skip"] = False
    return masking.sdpa_mask(*args, **options)


def _documents(positions: Tensor, is_real: Tensor | None) -> Tensor:
    """For each token, the count of documents so far. One starts at each least position."""
    if is_real is not None:
        positions = positions.masked_fill(~is_real, torch.iinfo(positions.dtype).max)
    starts = positions == positions.amin(1, keepdim=True)
    return (starts if is_real is None else starts & is_real).cumsum(1).clamp_min(1)


def _with_documents(prepare: Any) -> Any:
    """transformers finds packed documents only with no cache and no padding mask.

    A plain call makes a cache, and its documents would then see each other.
    """
    names = list(inspect.signature(prepare).parameters)

    @functools.wraps(prepare)
    def prepared(*args: Any, **kwargs: Any) -> Any:
        result = prepare(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        positions = given.get("position_ids")
        if given["config"]._attn_implementation != "kiln" or positions is None:
            return result
        is_done, padding, documents = result[:3]
        batch, length = given[names[1]].shape[:2]
        if (
            is_done
            or documents is not None
            or length == 1
            or given.get("encoder_hidden_states") is not None
            or positions.shape[1:] != (length,)
            or positions.is_floating_point()
            or (padding is not None and padding.ndim != 2)
        ):
            return result
        # In the earlier form, the lengths and offsets of the queries are left out.
        keys, start = (result[4], result[5]) if len(result) == 7 else (result[3], 0)
        is_traced = torch.compiler.is_compiling() or positions.is_meta
        if keys != length and is_traced:
            return result
        if padding is not None:
            padding = padding[:, int(start) : int(start) + length] if keys != length else padding
            if padding.shape[1] != length:
                return result
        documents = _documents(positions.expand(batch, -1), padding)
        if not is_traced and not (documents[:, -1] > 1).any():
            return result
        if keys != length:
            raise ArgumentError(
                f"{NAME}: 'position_ids' start again, as for packed documents, which cannot be "
                "combined with a static cache or with cached tokens"
            )
        return *result[:2], documents, *result[3:]

    return prepared


def register(masking: ModuleType) -> None:
    masking.AttentionMaskInterface.register("kiln", functools.partial(_mask, masking))
    prepare = getattr(masking, "_preprocess_mask_arguments", None)
    if prepare is not None:
        vars(masking)["_preprocess_mask_arguments"] = _with_documents(prepare)
