"""Views of parameters as batches of matrices."""

import math

import torch

from kiln._errors import ArgumentError
from kiln.torch._base import Arguments

_WRITTEN = ("p", "m", "master")


def batch_shape(shape: torch.Size, heads: int) -> tuple[int, int, int]:
    return math.prod(shape[:-2]) * heads, shape[-2] // heads, shape[-1]


def _viewed(name: str, tensor: torch.Tensor | None, heads: int) -> torch.Tensor | None:
    if tensor is None or (heads == 1 and tensor.ndim <= 3):
        return tensor
    batch = tensor.reshape(batch_shape(tensor.shape, heads))
    if name in _WRITTEN and batch.data_ptr() != tensor.data_ptr():
        raise ArgumentError(
            f"Muon: a parameter of shape {list(tensor.shape)} and strides {list(tensor.stride())} "
            "cannot be viewed as a batch of matrices; make it contiguous"
        )
    return batch


def as_batch(lists: Arguments, heads: int) -> Arguments:
    """The lists of a call, with at most three axes to each weight and to what has its shape."""
    if heads == 1 and all(p.ndim <= 3 for p in lists["p"]):
        return lists
    shaped = (name for name in ("g", *_WRITTEN) if name in lists)
    return lists | {name: [_viewed(name, x, heads) for x in lists[name]] for name in shaped}
