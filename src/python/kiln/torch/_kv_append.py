"""Calls the kernel kv_append."""

from typing import Any

import torch
from torch import Tensor

import kiln


def _is_shifted(k_cache: Tensor, v_cache: Tensor) -> bool:
    """transformers' pools are views of one, some pages apart, and its tables keep them apart."""
    if torch.compiler.is_compiling() or type(k_cache) is not Tensor:
        return False
    return 0 < abs(v_cache.data_ptr() - k_cache.data_ptr()) < k_cache.nbytes


def append(
    new: tuple[Tensor, Any], caches: tuple[Tensor, Tensor], lengths: Any, **options: Any
) -> Tensor:
    """Writes new keys and values at `lengths`, and gives the lengths that result."""
    kernel, pages = kiln.kernel("kv_append"), options.get("pages")
    after = new[0].new_empty((new[0].shape[0],), dtype=torch.int32)
    if pages is not None and caches[0].is_contiguous() and _is_shifted(*caches):
        # A call cannot write two tensors that overlap.
        kernel(new[0], None, caches[0], None, lengths, after, **options)
        kernel(new[1], None, caches[1], None, lengths, after, pages, k_scale=options.get("v_scale"))
    else:
        kernel(*new, *caches, lengths, after, **options)
    return after
