"""DeepSpeed's three ways to change a score, as a kernel's one bias and one mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from kiln._errors import ArgumentError
from kiln.torch._attend import require_tensor, with_rank


class Masks(NamedTuple):
    rpe: Tensor | None
    key_padding_mask: Tensor | None
    attn_mask: Tensor | None
    key_padding_mask_mode: str
    attn_mask_mode: str


def require_mode(caller: str, name: str, mode: str) -> None:
    if mode not in ("add", "mul"):
        raise ArgumentError(f'{caller}: argument \'{name}\' must be "add" or "mul", not {mode!r}')


def _broadcastable(caller: str, name: str, given: Tensor, shape: tuple[int, ...]) -> Tensor:
    require_tensor(caller, name, given)
    if name == "attn_mask" and given.ndim == 3 and given.shape[0] != 1:
        raise ArgumentError(
            f"{caller}: argument '{name}' has shape {list(given.shape)}, whose first axis could be "
            "the batch or the heads; make it [rows, columns] or [batch, heads, rows, columns]"
        )
    if name == "key_padding_mask" and given.ndim in (2, 3):
        x = given[(slice(None), *(None,) * (4 - given.ndim))]
    else:
        x = with_rank(given, 4)
    if x.ndim != 4 or any(n != 1 and n != size for n, size in zip(x.shape, shape, strict=True)):
        wanted = [shape[0], shape[3]] if name == "key_padding_mask" else list(shape)
        raise ArgumentError(
            f"{caller}: argument '{name}' must broadcast to {wanted}, "
            f"but has shape {list(given.shape)}"
        )
    return x


def bias_and_mask(
    caller: str, masks: Masks, shape: tuple[int, ...]
) -> tuple[Tensor | None, Tensor | None]:
    """`shape` is that of the dense scores. Mode "mul" hides the keys where a mask is 0."""
    bias, mask = None, None
    for name, given, mode in (
        ("key_padding_mask", masks.key_padding_mask, masks.key_padding_mask_mode),
        ("attn_mask", masks.attn_mask, masks.attn_mask_mode),
        ("rpe", masks.rpe, "add"),
    ):
        require_mode(caller, f"{name}_mode", mode)
        if given is None:
            continue
        x = _broadcastable(caller, name, given, shape)
        if mode == "mul":
            mask = x.bool() if mask is None else mask & x.bool()
        elif x.dtype == torch.bool:
            raise ArgumentError(
                f"{caller}: argument '{name}' is bool, which hides nothing when it is added; "
                'a mask that is True where a key counts needs the mode "mul"'
            )
        else:
            x = x if x.is_floating_point() and x.itemsize <= 4 else x.float()
            bias = x if bias is None else bias.float() + x
    return bias, mask
