"""The arguments of a torch call, as the operations take them."""

import numbers
from typing import Any

import torch
from torch import Tensor

from kiln.torch._flex import arrays
from kiln.torch._flex.arrays import Value, shape_of
from kiln.torch._flex.source import Untraceable, is_literal
from kiln.torch._flex.values import Body, Scalar, Variable, convert, dtype_of_number


class Cell:
    """A traced tensor. An operation in place gives it another value."""

    def __init__(self, value: Value) -> None:
        self.value = value
        # Whether another tensor shares its elements.
        self.is_view = False

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(shape_of(self.value))


def view_of(source: Cell, value: Value) -> Cell:
    result = Cell(value)
    source.is_view = result.is_view = True
    return result


def operand(body: Body, x: Any, depths: tuple[int, ...] = ()) -> Any:
    """A tensor or a number as the operations take it. Anything else stays as it is."""
    if type(x) is Cell:
        return x.value
    if type(x) not in (int, float, bool):
        if isinstance(x, Tensor):
            return arrays.captured(body, x)
        if isinstance(x, torch.SymInt | torch.SymFloat):
            return Variable(x)
        if isinstance(x, torch.SymBool) or type(x).__name__ in ("bool", "bool_"):
            return Variable(bool(x))
        if not isinstance(x, numbers.Real):
            return x
        x = int(x) if isinstance(x, numbers.Integral) else float(x)
    return x if depths and is_literal(body.site, x, depths) else Variable(x)


def returned(body: Body, name: str, result: Any) -> Scalar:
    """What the function `name` has returned, as a 0-d tensor."""
    x = operand(body, result)
    if type(x) is Variable:
        return convert(body, x, dtype_of_number(x.value))
    if not isinstance(x, Value):
        raise Untraceable(f"{name} must return a tensor, but returned {type(x).__name__}")
    x = arrays.squeeze(body, x) if type(x) is arrays.Array else x
    if not isinstance(x, Scalar):
        got = f"the shape {list(result.shape)}"
        raise Untraceable(f"{name} must return one element, but its result has {got}")
    return x
