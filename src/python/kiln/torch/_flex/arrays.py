"""Tensors with axes: captured ones, their parts, and arithmetic on those.

An array is only a way to compute each of its elements. It costs no statement until it is indexed
down to a scalar or reduced, and a reduction is written out element by element.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kiln.torch._flex import arithmetic
from kiln.torch._flex.arithmetic import Operation
from kiln.torch._flex.values import (
    Body,
    Operand,
    Scalar,
    Variable,
    bounds,
    category,
    convert,
    kind_of,
    promote_types,
    value_of,
)

MOST_REDUCED = 256

Indices = Sequence[Operand]


@dataclass(slots=True)
class Array:
    shape: tuple[int, ...]
    dtype: torch.dtype
    # It takes indices that count from the start.
    element: Callable[[Indices], Scalar]
    # The kernel's name for each size, where it has one.
    size_names: Sequence[str | None] = ()


Value = Scalar | Array


def shape_of(x: object) -> tuple[int, ...]:
    return x.shape if type(x) is Array else ()


def _array(shape: Sequence[int], dtype: torch.dtype, element: Callable[[Indices], Scalar]) -> Value:
    return Array(tuple(shape), dtype, element, [None] * len(shape)) if shape else element(())


def _at(x: Any, indices: Indices) -> Any:
    """The element that broadcasting pairs with `indices`."""
    if type(x) is not Array:
        return x
    pairs = zip(indices[len(indices) - len(x.shape) :], x.shape, strict=True)
    return x.element([0 if size == 1 else i for i, size in pairs])


def captured(body: Body, tensor: Tensor) -> Value:
    name, dtype = body.captures.tensor(tensor, body.has_gradient), tensor.dtype

    def read(indices: Indices) -> Scalar:
        texts = "".join([f"{convert(body, i, torch.int64).text}, " for i in indices])
        return body.any_value(f"{name}[{texts}0]", dtype)

    if not tensor.ndim:
        return read(())
    return Array(tuple(tensor.shape), dtype, read, [f"{name}_{i}" for i in range(tensor.ndim)])


def elementwise(body: Body, operation: Operation, args: list[Any], kwargs: dict[str, Any]) -> Value:
    arrays = [x for x in (*args, *kwargs.values()) if type(x) is Array]
    if not arrays:
        return operation(body, *args, **kwargs)
    try:
        shape = torch.broadcast_shapes(*[x.shape for x in arrays])  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise TypeError(f"the shapes {[list(x.shape) for x in arrays]} do not broadcast") from None
    dtype = functools.reduce(promote_types, [x.dtype for x in arrays])

    def prepared(x: Any) -> Any:
        # Beside a tensor with axes, one without counts only by its category.
        is_weak = type(x) is Scalar and 0 < category(x.dtype) <= category(dtype)
        return convert(body, x, dtype) if is_weak else x

    args, kwargs = [prepared(x) for x in args], {key: prepared(x) for key, x in kwargs.items()}

    def element(indices: Indices) -> Scalar:
        named = {key: _at(x, indices) for key, x in kwargs.items()}
        return operation(body, *[_at(x, indices) for x in args], **named)

    return _array(shape, element([0] * len(shape)).dtype, element)


def _from_start(body: Body, index: Operand, size: int, size_name: str | None) -> Operand:
    if type(index) is not Scalar:
        number = value_of(index)
        if isinstance(number, bool) or not isinstance(number, int | torch.SymInt):
            raise TypeError(f"an index must be an integer, but got {type(number).__name__}")
        if not -size <= number < size:
            raise TypeError(f"index {number} is outside an axis of size {size}")
        return Variable(number + size if number < 0 else number)
    if category(index.dtype) != 1 or index.dtype is torch.uint8:
        raise TypeError(f"an index must be a signed integer, but is {index.dtype}; use .long()")
    index = convert(body, index, torch.int64)
    if index.is_natural:
        return index
    length: Operand = Variable(size)
    if size_name:
        most = bounds(size)[1]
        kind = kind_of(torch.int64, 0, most)
        length = Scalar(f"{kind}({size_name})", torch.int64, kind, 0, most, True)
    # Only a negative index takes the sum, which then cannot overflow.
    negative = Scalar(index.text, torch.int64, index.kind, min(index.low, 0), 0)
    from_end = arithmetic.add(body, negative, length)
    return arithmetic.where(body, arithmetic.less(body, index, 0), from_end, index)


def _stepped(body: Body, part: slice, size: int) -> tuple[int, Callable[[Operand], Operand]]:
    if any(isinstance(x, Tensor) for x in (part.start, part.stop, part.step)):
        raise TypeError("a slice's bounds cannot be tensors; add the offset to the index")
    chosen = range(size)[part]
    if chosen.step < 0:
        raise TypeError("a slice's step must be positive")
    start, step = Variable(chosen.start), chosen.step

    def moved(i: Operand) -> Operand:
        offset = arithmetic.multiply(body, convert(body, i, torch.int64), step)
        return arithmetic.add(body, offset, start)

    return len(chosen), moved


def index(body: Body, x: Value, subscript: list[Any]) -> Value:
    """x[subscript], which holds integers, slices, None, an ellipsis, or one tensor with axes."""
    shape = shape_of(x)
    spare = len(shape) - sum(part is not None and part is not ... for part in subscript)
    if spare < 0:
        raise TypeError(f"there are too many indices for the shape {list(shape)}")
    kinds = [type(part) for part in subscript]
    if kinds.count(Array) > 1 or (Array in kinds and not {*kinds} <= {Array, Scalar, Variable}):
        raise TypeError("only one index may have axes, and then the others must be integers")
    gap = kinds.index(type(...)) if type(...) in kinds else len(subscript)
    subscript = [*subscript[:gap], *[slice(None)] * spare, *subscript[gap + 1 :]]

    sizes: list[int] = []
    names: list[str | None] = []
    # For each axis of `x`, its index as a function of the result's.
    sources: list[Callable[[Indices], Operand]] = []

    def take(part: Any, size: int, name: str | None) -> Callable[[Indices], Operand]:
        axis = len(sizes)
        if type(part) is Array:
            end = axis + len(part.shape)
            sizes.extend(part.shape)
            names.extend(part.size_names)
            return lambda at: _from_start(body, part.element(at[axis:end]), size, name)
        if type(part) is not slice:
            fixed = _from_start(body, part, size, name)
            return lambda at: fixed
        is_whole = part.start is part.stop is part.step is None
        count, moved = (size, lambda i: i) if is_whole else _stepped(body, part, size)
        sizes.append(count)
        names.append(name if is_whole else None)
        return lambda at: moved(at[axis])

    for part in subscript:
        if part is None:
            sizes.append(1)
            names.append(None)
        else:
            assert isinstance(x, Array)
            sources.append(take(part, shape[len(sources)], x.size_names[len(sources)]))

    def element(at: Indices) -> Scalar:
        return x.element([source(at) for source in sources]) if isinstance(x, Array) else x

    return Array(tuple(sizes), x.dtype, element, names) if sizes else element(())


def _axes(dim: Any, rank: int) -> list[int]:
    if dim is None or dim in ((), []):
        return list(range(rank))
    chosen = list(dim) if isinstance(dim, tuple | list) else [dim]
    if not all(type(axis) is int and -max(rank, 1) <= axis < max(rank, 1) for axis in chosen):
        raise TypeError(f"a tensor of rank {rank} has no axis {dim}")
    return sorted({axis % rank for axis in chosen}) if rank else []


def unsqueeze(body: Body, input: Value, dim: int) -> Value:
    (axis,) = _axes(dim, len(shape_of(input)) + 1)
    return index(body, input, [*[slice(None)] * axis, None])


def squeeze(body: Body, input: Value, dim: Any = None) -> Value:
    shape = shape_of(input)
    axes = _axes(dim, len(shape))
    zero = convert(body, 0, torch.int64)
    parts = [zero if axis in axes and size == 1 else slice(None) for axis, size in enumerate(shape)]
    return index(body, input, parts)


def filled(shape: Sequence[int], value: Scalar) -> Value:
    return _array(shape, value.dtype, lambda at: value)


def cast(body: Body, x: Value, dtype: torch.dtype) -> Value:
    return elementwise(body, convert, [x, dtype], {})


def _chain(join: Operation) -> Operation:
    return lambda body, terms: functools.reduce(functools.partial(join, body), terms)


def _reduce(body: Body, of_terms: Operation, x: Value, dim: Any, keepdim: bool) -> Value:
    shape = shape_of(x)
    axes = _axes(dim, len(shape))
    count = math.prod(shape[axis] for axis in axes)
    if not 0 < count <= MOST_REDUCED:
        raise TypeError(f"it takes from 1 to {MOST_REDUCED} elements, but got {count}")
    kept = [axis for axis in range(len(shape)) if keepdim or axis not in axes]

    def element(at: Indices) -> Scalar:
        given = dict(zip(kept, at, strict=True))
        choices = [range(size) if i in axes else [given[i]] for i, size in enumerate(shape)]
        return of_terms(body, [_at(x, indices) for indices in itertools.product(*choices)])

    return _array([1 if axis in axes else shape[axis] for axis in kept], x.dtype, element)


def _widened(body: Body, x: Value) -> Value:
    """Sums of 16-bit floats are rounded once."""
    return cast(body, x, torch.float32) if x.dtype in (torch.float16, torch.bfloat16) else x


def _accumulation(join: Operation, is_mean: bool = False) -> Callable[..., Value]:
    def operation(
        body: Body, input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Value:
        dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
        total = _reduce(body, _chain(join), _widened(body, cast(body, input, dtype)), dim, keepdim)
        if is_mean:
            if not dtype.is_floating_point:
                raise TypeError(f"torch does not define it for {input.dtype}")
            count = int(math.prod(shape_of(input)) // math.prod(shape_of(total)))
            total = elementwise(body, arithmetic.divide, [total, count], {})
        return cast(body, total, dtype)

    return operation


def _test(join: Operation) -> Callable[..., Value]:
    def operation(body: Body, input: Value, dim: Any = None, keepdim: bool = False) -> Value:
        result = _reduce(body, _chain(join), cast(body, input, torch.bool), dim, keepdim)
        return cast(body, result, torch.uint8) if input.dtype is torch.uint8 else result

    return operation


def _extreme(join: Operation) -> Callable[..., Value]:
    def of_terms(body: Body, terms: list[Scalar]) -> Scalar:
        best = _chain(join)(body, terms)
        if not best.dtype.is_floating_point:
            return best
        # Equal elements share the gradient evenly, where a chain of pairs would halve it at each.
        value = body.let(f"detach({best.text})")
        change, count = f"{best.kind}(0)", f"{best.kind}(0)"
        for x in terms:
            is_best = body.let(f"{x.text} == {value} and is_finite({value})")
            change = body.let(f"{change} + select({is_best}, {x.text} - {value}, 0)")
            count = body.let(f"{count} + {best.kind}({is_best})")
        return body.rounded(f"{value} + {change} / max({count}, 1)", best.dtype)

    return lambda body, input, dim=None, keepdim=False: _reduce(body, of_terms, input, dim, keepdim)


def _dot(body: Body, input: Value, other: Value) -> Value:
    if len(shape_of(input)) != 1 or shape_of(input) != shape_of(other):
        raise TypeError("it takes two vectors of one length")
    products = elementwise(
        body, arithmetic.multiply, [_widened(body, x) for x in (input, other)], {}
    )
    total = _reduce(body, _chain(arithmetic.add), products, None, False)
    return cast(body, total, promote_types(input.dtype, other.dtype))


def _norm(
    body: Body, input: Value, p: Any = 2, dim: Any = None, keepdim: bool = False, **unset: Any
) -> Value:
    if p not in (2, "fro", None) or any(x is not None for x in unset.values()):
        raise TypeError("only the plain Euclidean norm is supported")
    wide = _widened(body, input)
    squares = elementwise(body, arithmetic.multiply, [wide, wide], {})
    total = _reduce(body, _chain(arithmetic.add), squares, dim, keepdim)

    def root(body: Body, x: Scalar) -> Scalar:
        # As in torch, its gradient at 0 is 0.
        return body.rounded(f"sqrt(select({x.text} == 0, 0, {x.text}))", x.dtype)

    if not input.dtype.is_floating_point:
        raise TypeError(f"torch does not define it for {input.dtype}")
    return cast(body, elementwise(body, root, [total], {}), input.dtype)


REDUCTIONS: dict[str, Callable[..., Value]] = {
    "sum": _accumulation(arithmetic.add),
    "mean": _accumulation(arithmetic.add, is_mean=True),
    "prod": _accumulation(arithmetic.multiply),
    "all": _test(arithmetic.logical_and),
    "any": _test(arithmetic.logical_or),
    "amin": _extreme(arithmetic.minimum),
    "amax": _extreme(arithmetic.maximum),
    "norm": _norm,
    "dot inner matmul __matmul__": _dot,
}
