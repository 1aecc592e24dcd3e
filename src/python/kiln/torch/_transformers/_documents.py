"""Packed documents, as the number of the document that each token belongs to."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import kiln
from kiln._errors import ArgumentError
from kiln.torch._attend import require_tensor
from kiln.torch._transformers._masks import may_read
from kiln.torch._transformers._models import IMPLEMENTATIONS, NAME

_BY_OFFSETS = """
kernel documents(cu_seq_lens: i32[offsets], numbers: out i32[*tokens]) {
  require offsets >= 2, "'cu_seq_lens_q' and '_k' must have 2 offsets or more"
  each i in offsets {
    let offset, before = i64(cu_seq_lens[i]), i64(cu_seq_lens[max(i - 1, 0)])
    require before <= offset and (i > 0 or offset == 0) and (i < offsets - 1 or offset == tokens),
        "'cu_seq_lens_q' and '_k' must rise from 0 to the {} tokens, but have {} at index {}",
        tokens, offset, i
  }
  each i in tokens {
    let last = i32(offsets) - 1
    let steps = 32 - leading_zeros(last)
    var number = i32(0)
    for step in 0..steps {
      let probe = min(number + (1 << steps - 1 - step), last)
      number = select(i64(cu_seq_lens[probe]) <= i, probe, number)
    }
    numbers[i] = number
  }
}
"""


@functools.cache
def _by_offsets() -> Any:
    return kiln.parse(_BY_OFFSETS)


def offsets_of(name: str, given: Any, device: torch.device) -> Tensor:
    require_tensor(NAME, name, given, "documents + 1")
    if given.dtype == torch.int64:
        # Clamped, so that an offset out of range does not wrap into it.
        given = given.clamp(-1, torch.iinfo(torch.int32).max).int()
    offsets: Tensor = given.to(device)
    return offsets


def by_offsets(offsets: Tensor, batch: int, length: int) -> Tensor:
    """[batch, length]. Offsets count through the whole batch."""
    numbers = offsets.new_empty((batch, length), dtype=torch.int32)
    kernel = kiln.parse(_BY_OFFSETS) if torch.compiler.is_dynamo_compiling() else _by_offsets()
    kernel(offsets, numbers)
    return numbers


def _by_positions(positions: Tensor, is_real: Tensor | None) -> Tensor:
    """For each token, the count of documents so far. One starts at each least position.

    So does one at the first token, since a row may begin in the middle of a document.
    """
    if is_real is None:
        is_real = torch.ones_like(positions, dtype=torch.bool)
    positions = positions.masked_fill(~is_real, torch.iinfo(positions.dtype).max)
    starts = (positions == positions.amin(1, keepdim=True)) | (is_real.cumsum(1) == 1)
    return (starts & is_real).cumsum(1).clamp_min(1)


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
        if given["config"]._attn_implementation not in IMPLEMENTATIONS or positions is None:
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
        is_traced = not may_read(positions)
        if keys != length and is_traced:
            return result
        if padding is not None:
            padding = padding[:, int(start) : int(start) + length] if keys != length else padding
            if padding.shape[1] != length:
                return result
        documents = _by_positions(positions.expand(batch, -1), padding)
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
    prepare = getattr(masking, "_preprocess_mask_arguments", None)
    if prepare is not None:
        vars(masking)["_preprocess_mask_arguments"] = _with_documents(prepare)
