"""Scalar arguments, as the host or a kernel needs them."""

import numbers
from typing import Any

import torch

from kiln._errors import ArgumentError
from kiln._frameworks import describe


def real(caller: str, name: str, value: Any) -> float:
    """The value of a Python, NumPy or one-element tensor scalar. A GPU is waited for."""
    if type(value) in (float, int):
        return float(value)
    is_array = isinstance(value, torch.Tensor) or hasattr(value, "__dlpack__")
    number = value.item() if is_array and all(size == 1 for size in value.shape) else value
    if not isinstance(number, numbers.Real) or isinstance(number, bool):
        got = (
            f"a tensor of shape {list(value.shape)}"
            if number is value and is_array
            else describe(number)
        )
        raise ArgumentError(f"{caller}: argument '{name}' must be a real scalar, but got {got}")
    return float(number)


def integer(caller: str, name: str, value: Any) -> int:
    if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        return value  # type: ignore[return-value]
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if type(number) is not int:
        raise ArgumentError(
            f"{caller}: argument '{name}' must be an integer, but got {describe(value)}"
        )
    return number


def scalar_on(device: torch.device, value: Any) -> Any:
    """torch lets a scalar have shape [1], and live on another GPU than a parameter."""
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        return value
    return value.reshape(()) if value.is_cpu else value.reshape(()).to(device)
