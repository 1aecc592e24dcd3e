"""The operation that each of torch's functions, methods and operators is."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kiln.torch._flex import arithmetic, arrays
from kiln.torch._flex.arithmetic import OPERATIONS, Operation
from kiln.torch._flex.arrays import Value, shape_of
from kiln.torch._flex.operands import Cell, operand, view_of
from kiln.torch._flex.values import Body, Scalar, convert

# It takes the function's body, and then the arguments of a torch call.
Handler = Callable[..., Any]

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "tensor": "other"}


def _elementwise(operation: Operation) -> Handler:
    def handler(body: Body, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        last = len(args) + len(kwargs) - 1
        values = [operand(body, x, (last - i,)) for i, x in enumerate((*args, *kwargs.values()))]
        named = dict(zip(kwargs, values[len(args) :], strict=True)) if kwargs else kwargs
        result = arrays.elementwise(body, operation, values[: len(args)], named)
        return _assign(body, args[0], result) if inplace else result

    return handler


def _operator(operation: Operation, is_reflected: bool = False) -> Handler:
    def handler(body: Body, first: Any, second: Any) -> Value:
        a, b = operand(body, first), operand(body, second, (0, 1))
        if is_reflected:
            a, b = b, a
        if type(a) is arrays.Array or type(b) is arrays.Array:
            return arrays.elementwise(body, operation, [a, b], {})
        return operation(body, a, b)

    return handler


def _assign(body: Body, target: Cell, value: Value) -> Cell:
    if target.is_view:
        raise TypeError("it changes a tensor that shares its elements; write it out of place")
    if not torch.can_cast(value.dtype, target.dtype) or shape_of(value) != shape_of(target.value):
        raise TypeError(f"its result, of {value.dtype}, does not fit the tensor that it changes")
    target.value = arrays.cast(body, value, target.dtype)
    return target


def _in_place(handler: Handler) -> Handler:
    return lambda body, self, *args, **kwargs: _assign(
        body, self, handler(body, self, *args, **kwargs)
    )


def _viewing(operation: Callable[..., Value]) -> Handler:
    return lambda body, input, *args, **kwargs: view_of(
        input, operation(body, input.value, *args, **kwargs)
    )


def _reducing(operation: Callable[..., Value]) -> Handler:
    def handler(body: Body, *args: Any, **kwargs: Any) -> Value:
        def taken(x: Any) -> Any:
            return operand(body, x) if isinstance(x, Cell | Tensor) else x

        named = {_SYNONYMS.get(name, name): taken(x) for name, x in kwargs.items()}
        return operation(body, *map(taken, args), **named)

    return handler


def _extreme(pairwise: str, whole: str) -> Handler:
    def handler(body: Body, input: Any, other: Any = None, **options: Any) -> Any:
        if options or not isinstance(other, Cell | Tensor | None):
            raise TypeError(f"its form with an axis gives indices too; use '{whole}'")
        if other is None:
            return _HANDLERS[whole](body, input)
        return _HANDLERS[pairwise](body, input, other)

    return handler


def _index(body: Body, self: Any, subscript: Any) -> Any:
    parts = subscript if type(subscript) is tuple else (subscript,)
    result = arrays.index(body, operand(body, self), [operand(body, x) for x in parts])
    is_copy = any(isinstance(x, Cell | Tensor) for x in parts)
    return result if is_copy else view_of(self, result)


def _embedding(body: Body, input: Any, weight: Any, **options: Any) -> Any:
    for name in ("padding_idx", "max_norm", "scale_grad_by_freq", "sparse"):
        if options.get(name) is not None and options[name] is not False:
            raise TypeError(f"'{name}' is not supported")
    return _index(body, weight, input)


def _to(body: Body, self: Any, *args: Any, dtype: Any = None, **options: Any) -> Any:
    """Every traced value is on the device of the call."""
    for x in (*args, *options.values()):
        dtype = x if isinstance(x, torch.dtype) else getattr(x, "dtype", dtype)
    if type(self) is Cell and dtype in (None, self.dtype) and not options.get("copy"):
        return self
    return arrays.cast(body, operand(body, self), dtype or self.dtype)


def _type(body: Body, self: Any, dtype: torch.dtype) -> Any:
    if not isinstance(dtype, torch.dtype):
        raise TypeError("it takes a torch.dtype")
    return _to(body, self, dtype)


def _to_dtype(dtype: torch.dtype) -> Handler:
    return lambda body, self: _to(body, self, dtype)


def _filled(body: Body, shape: Any, value: Any, dtype: torch.dtype) -> Value:
    scalar = arithmetic.detach(body, value) if type(value) is Scalar else value
    return arrays.filled([shape] if type(shape) is int else shape, convert(body, scalar, dtype))


def _new_full(
    body: Body, self: Any, size: Any, fill_value: Any, dtype: Any = None, **placement: Any
) -> Value:
    return _filled(body, size, operand(body, fill_value), dtype or self.dtype)


def _new(value: int) -> Handler:
    def handler(body: Body, self: Any, *sizes: Any, dtype: Any = None, **options: Any) -> Value:
        shape = options.get("size", sizes[0] if len(sizes) == 1 else sizes)
        return _filled(body, shape, value, dtype or self.dtype)

    return handler


def _like(handler: Handler) -> Handler:
    return lambda body, input, *args, **kwargs: handler(body, input, input.shape, *args, **kwargs)


def _reshape(body: Body, input: Value, *shape: Any) -> Value:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    if math.prod(shape_of(input)) != 1 or not all(size in (1, -1) for size in sizes):
        raise TypeError("it is supported only for a single element")
    return arrays.index(body, arrays.squeeze(body, input), [None] * len(sizes))


def _reciprocal_times(body: Body, number: Any, x: Scalar) -> Scalar:
    """That is how torch rounds `number / x`."""
    return arithmetic.multiply(body, OPERATIONS["reciprocal"](body, x), number)


_NAMED = {name: operation for names, operation in OPERATIONS.items() for name in names.split()}
_CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_HANDLERS: dict[str, Handler] = {
    **{name: _elementwise(operation) for name, operation in _NAMED.items()},
    **{name: _reducing(f) for names, f in arrays.REDUCTIONS.items() for name in names.split()},
    **{name: _to_dtype(dtype) for name, dtype in _CASTS.items()},
    "min": _extreme("minimum", "amin"),
    "max": _extreme("maximum", "amax"),
    "__getitem__": _index,
    "to": _to,
    "type_as": _to,
    "type": _type,
    "contiguous": lambda body, self: self,
    "detach": _viewing(lambda body, x: arrays.elementwise(body, arithmetic.detach, [x], {})),
    "unsqueeze": _viewing(arrays.unsqueeze),
    "squeeze": _viewing(arrays.squeeze),
    "reshape": _viewing(_reshape),
    "view": _viewing(_reshape),
    "new_zeros": _new(0),
    "new_ones": _new(1),
    "new_full": _new_full,
    "new_tensor": lambda body, self, data, **options: _new_full(body, self, (), data, **options),
    "zeros_like": _like(_new(0)),
    "ones_like": _like(_new(1)),
    "full_like": _like(_new_full),
}
_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_PREFIXES = {"neg": "neg", "pos": "positive", "abs": "abs", "invert": "bitwise_not"}

METHODS: dict[str, Handler] = {
    **{name: handler for name, handler in _HANDLERS.items() if hasattr(Tensor, name)},
    **{f"__{word}__": _operator(_NAMED[name]) for word, name in _OPERATORS.items()},
    **{f"__r{word}__": _operator(_NAMED[name], True) for word, name in _OPERATORS.items()},
    **{f"__{name}__": _operator(_NAMED[name]) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"__{word}__": _HANDLERS[name] for word, name in _PREFIXES.items()},
    "__rtruediv__": _operator(_reciprocal_times, True),
    "where": _elementwise(
        lambda body, x, condition, other: _NAMED["where"](body, condition, x, other)
    ),
}
IN_PLACE: dict[str, Handler] = {
    **{f"{name}_": _in_place(_HANDLERS[name]) for name in _NAMED if hasattr(Tensor, f"{name}_")},
    **{f"__i{word}__": _in_place(METHODS[f"__{word}__"]) for word in _OPERATORS},
}
# By identity, since a custom operator may have the name of one of torch's.
FUNCTIONS: dict[object, Handler] = {
    **{
        getattr(module, name): handler
        for module in (torch, torch.special, functional)
        for name, handler in _HANDLERS.items()
        if callable(vars(module).get(name))
    },
    **{getattr(Tensor, name): handler for name, handler in METHODS.items()},
    functional.embedding: _embedding,
}
