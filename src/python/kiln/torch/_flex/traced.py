"""What a traced function gets in place of tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from kiln._errors import CompileError
from kiln.torch._flex.handlers import FUNCTIONS, IN_PLACE, METHODS, Handler
from kiln.torch._flex.source import calls_isinstance, error_at, users_site

if TYPE_CHECKING:
    from kiln.torch._flex.tape import Tape

_APPLY = torch.autograd.Function.apply.__code__
_IS_TENSOR = torch.is_tensor.__code__


def _refusal(problem: str) -> CompileError:
    return error_at(users_site(), problem)


class Traced:
    """The result of a tape's entry. Its operations are added below."""

    __slots__ = ("entry", "tape")
    # NumPy's scalars then leave an operator to this class.
    __array_ufunc__ = None

    def __init__(self, tape: Tape, entry: int) -> None:
        self.tape, self.entry = tape, entry

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if function is torch.is_floating_point:
            return args[0].is_floating_point()
        if (handler := FUNCTIONS.get(function)) is None:
            if name in IN_PLACE or name == "__setitem__":
                raise _refusal(f"'{name}' would write a traced value into a real tensor")
            raise _refusal(f"'{torch.overrides.resolve_name(function) or name}' cannot be traced")
        tape = _tape_of((*args, *kwargs.values()) if kwargs else args)
        return tape.record(name, handler, args, kwargs, users_site())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # An autograd.Function calls no hook, but it does ask each argument whether it is a tensor.
        caller = sys._getframe(1)
        if caller.f_code is _APPLY:
            raise _refusal("an autograd.Function cannot be traced; write it in torch's operations")
        # torch's C++ asks too, and would read what it took for a tensor.
        is_asked = caller.f_code is _IS_TENSOR or (
            not caller.f_globals.get("__name__", "").startswith(("torch.", "kiln."))
            and calls_isinstance(caller.f_code, caller.f_lasti)
        )
        return Tensor if is_asked else Traced

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor has no attribute '{name}'")
        raise _refusal(f"'Tensor.{name}' cannot be traced")

    def __bool__(self) -> NoReturn:
        raise _refusal(
            "control flow cannot depend on a traced value; use torch.where, torch.minimum and "
            "torch.maximum, and &, | and ~ for `and`, `or` and `not`"
        )

    def item(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _refusal(
            "a traced value has no Python value, since the function runs once for all positions; "
            "keep to torch's operations and tensors"
        )

    tolist = numpy = __array__ = __int__ = __float__ = __complex__ = __index__ = item
    __round__ = __floor__ = __ceil__ = __trunc__ = __hash__ = item

    def __setitem__(self, subscript: Any, value: Any) -> NoReturn:
        raise _refusal("an assignment to elements cannot be traced; use torch.where")

    def __repr__(self) -> str:
        return f"traced(shape={list(self.shape)}, dtype={self.dtype})"

    # With a `__len__`, torch would take an index of this class for a tuple of indices.
    def __iter__(self) -> Iterator[Traced]:
        if not self.ndim:
            raise _refusal("a 0-d tensor has no elements to iterate over")
        return iter([self[i] for i in range(self.shape[0])])  # type: ignore[index]

    @property
    def device(self) -> torch.device:
        return self.tape.device

    @property
    def dtype(self) -> torch.dtype:
        return self.tape.cell(self.entry).dtype

    @property
    def shape(self) -> torch.Size:
        return self.tape.cell(self.entry).shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


def _tape_of(arguments: Any) -> Any:
    for x in arguments:
        if type(x) is Traced:
            return x.tape
        if type(x) in (tuple, list) and (tape := _tape_of(x)):
            return tape
    return None


def _method(name: str, handler: Handler) -> Callable[..., Any]:
    return lambda *args, **kwargs: args[0].tape.record(name, handler, args, kwargs, users_site())


for _name, _handler in (METHODS | IN_PLACE).items():
    setattr(Traced, _name, _method(_name, _handler))
