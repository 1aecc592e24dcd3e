"""torch's elementwise operations, with its promotion of types. Parameters have torch's names."""

from collections.abc import Callable
from typing import Any

import torch

from kiln.torch._flex import floats, integers
from kiln.torch._flex.source import Untraceable
from kiln.torch._flex.values import (
    Body,
    Operand,
    Scalar,
    as_kind,
    common_dtype,
    convert,
    value_of,
)

Operation = Callable[..., Scalar]


def _logic(word: str) -> Operation:
    """torch's and_masks and or_masks start from a constant, which is left out."""
    neutral = "true" if word == "and" else "false"

    def operation(body: Body, a: Scalar, b: Scalar) -> Scalar:
        if neutral in (a.text, b.text):
            return b if a.text == neutral else a
        return body.boolean(f"{a.text} {word} {b.text}")

    return operation


_both, _either, _differ = _logic("and"), _logic("or"), _logic("!=")


def _binary(on_bools: Operation | None, on_integers: Operation, on_floats: str | None) -> Operation:
    def operation(body: Body, input: Operand, other: Operand) -> Scalar:
        dtype = common_dtype(input, other)
        if dtype.is_floating_point and on_floats:
            return floats.apply(body, on_floats, input, other)
        chosen = on_bools if dtype is torch.bool else on_integers
        if chosen is None or dtype.is_floating_point:
            raise TypeError(f"torch does not define it for {dtype}")
        return chosen(body, convert(body, input, dtype), convert(body, other, dtype))

    return operation


def _unary(on_bools: str | None, on_integers: Operation | None, on_floats: str | None) -> Operation:
    """Without `on_integers` an integer stays as it is."""

    def operation(body: Body, input: Scalar) -> Scalar:
        if input.dtype is torch.bool:
            if on_bools:
                return body.boolean(on_bools.format(input.text))
        elif not input.dtype.is_floating_point:
            return on_integers(body, input) if on_integers else input
        elif on_floats:
            return floats.apply(body, on_floats, input)
        raise TypeError(f"torch does not define it for {input.dtype}")

    return operation


def _comparison(symbol: str) -> Operation:
    def operation(body: Body, input: Operand, other: Operand) -> Scalar:
        dtype = common_dtype(input, other)
        dtype = torch.int32 if dtype is torch.bool and symbol not in ("==", "!=") else dtype
        a, b = convert(body, input, dtype), convert(body, other, dtype)
        kind = a.kind if a.kind == b.kind else "i64"
        return body.boolean(f"{as_kind(a, kind)} {symbol} {as_kind(b, kind)}")

    return operation


def _logical(join: Operation) -> Operation:
    return lambda body, input, other: join(
        body, convert(body, input, torch.bool), convert(body, other, torch.bool)
    )


def _test(template: str, of_integers: bool) -> Operation:
    def operation(body: Body, input: Scalar) -> Scalar:
        if input.dtype.is_floating_point:
            return body.boolean(template.format(input.text))
        return convert(body, of_integers, torch.bool)

    return operation


def _division(on_integers: Operation, on_floats: Operation) -> Operation:
    def operation(body: Body, input: Operand, other: Operand) -> Scalar:
        dtype = common_dtype(input, other)
        if dtype is torch.bool:
            raise TypeError(f"torch does not define it for {dtype}")
        a, b = convert(body, input, dtype), convert(body, other, dtype)
        if dtype.is_floating_point:
            return on_floats(body, a, b)
        if type(other) is not Scalar and value_of(other) > 0 and b.high > 0:
            # Divisors are rarely negative, and the sign saves most of the work.
            b = Scalar(b.text, dtype, b.kind, max(b.low, 1), b.high, True)
        elif type(other) is not Scalar and value_of(other) == 0:
            raise Untraceable("an integer is divided by 0")
        return on_integers(body, a, b)

    return operation


def _with_alpha(plain: Operation) -> Operation:
    def operation(body: Body, input: Operand, other: Operand, *, alpha: Any = None) -> Scalar:
        if alpha is not None:
            other = multiply(body, convert(body, other, common_dtype(input, other)), alpha)
        return plain(body, input, other)

    return operation


add = _with_alpha(_binary(_either, integers.add, "{} + {}"))
subtract = _with_alpha(_binary(None, integers.subtract, "{} - {}"))
multiply = _binary(_both, integers.multiply, "{} * {}")
minimum = _binary(_both, integers.minimum, "min({}, {})")
maximum = _binary(_either, integers.maximum, "max({}, {})")
logical_and, logical_or = _logical(_both), _logical(_either)
less = _comparison("<")
_divisions = {
    None: floats.function(floats.FORMULAS["true_divide"]),
    "floor": _division(integers.floor_divide, floats.floor_divide),
    "trunc": _division(integers.truncating_divide, floats.truncating_divide),
}
# At a tie the input has all of the gradient, where a minimum or a maximum would share it.
_at_least = _binary(_either, integers.maximum, "select({0} >= {1}, {0}, max({0}, {1}))")
_at_most = _binary(_both, integers.minimum, "select({0} <= {1}, {0}, min({0}, {1}))")


def divide(body: Body, input: Operand, other: Operand, *, rounding_mode: Any = None) -> Scalar:
    if rounding_mode not in _divisions:
        raise TypeError('\'rounding_mode\' must be None, "trunc" or "floor"')
    return _divisions[rounding_mode](body, input, other)


def where(body: Body, condition: Scalar, input: Operand, other: Operand) -> Scalar:
    if common_dtype(condition) is not torch.bool:
        raise TypeError(f"its condition must be a bool, but is {common_dtype(condition)}")
    dtype = common_dtype(input, other)
    test = convert(body, condition, torch.bool)
    a, b = convert(body, input, dtype), convert(body, other, dtype)
    if dtype is torch.bool or dtype.is_floating_point:
        return Scalar(body.let(f"select({test.text}, {a.text}, {b.text})"), dtype, a.kind)
    return integers.select(body, test, a, b)


def _clamp(body: Body, input: Scalar, min: Any = None, max: Any = None) -> Scalar:
    limits = [x for x in (min, max) if x is not None]
    if not limits:
        raise TypeError("it needs 'min' or 'max'")
    result = convert(body, input, common_dtype(input, *limits))
    result = result if min is None else _at_least(body, result, min)
    return result if max is None else _at_most(body, result, max)


def _power(body: Body, input: Operand, exponent: Operand) -> Scalar:
    dtype = common_dtype(input, exponent)
    if dtype.is_floating_point:
        return floats.power(body, input, exponent)
    if dtype is torch.bool:
        raise TypeError(f"torch does not define it for {dtype}")
    if type(exponent) is not Scalar and value_of(exponent) < 0:
        raise TypeError("an integer has no negative powers")
    base = result = convert(body, input, dtype)
    if not (isinstance(exponent, int) and 0 < exponent <= 8):
        return integers.power(body, base, convert(body, exponent, dtype))
    for _ in range(exponent - 1):
        result = integers.multiply(body, result, base)
    return result


def _relu(body: Body, input: Scalar) -> Scalar:
    return where(body, _comparison("<=")(body, input, 0), 0, input)


def _nan_to_num(
    body: Body, input: Scalar, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Scalar:
    if not input.dtype.is_floating_point:
        return input
    most = torch.finfo(input.dtype).max
    given = zip((nan, posinf, neginf), (0, most, -most), strict=True)
    template = "select({0} != {0}, {1}, select({0} == inf, {2}, select({0} == -inf, {3}, {0})))"
    return floats.apply(body, template, input, *[usual if x is None else x for x, usual in given])


def _added(join: Operation) -> Operation:
    return lambda body, input, tensor1, tensor2, *, value=None: add(
        body, input, join(body, tensor1, tensor2), alpha=value
    )


def detach(body: Body, input: Scalar) -> Scalar:
    if not input.dtype.is_floating_point:
        return input
    return Scalar(body.let(f"detach({input.text})"), input.dtype, input.kind)


# Each key holds an operation's names in torch, torch.special, torch.nn.functional and Tensor.
OPERATIONS: dict[str, Operation] = {
    **{name: floats.function(template) for name, template in floats.FORMULAS.items()},
    "expit": floats.function(floats.FORMULAS["sigmoid"]),
    "arctanh": floats.function(floats.FORMULAS["atanh"]),
    "add": add,
    "sub subtract": subtract,
    "rsub": lambda body, input, other, **options: subtract(body, other, input, **options),
    "mul multiply": multiply,
    "div divide": divide,
    "floor_divide": _divisions["floor"],
    "remainder": _division(integers.remainder, floats.remainder),
    "fmod": _division(integers.fmod, floats.fmod),
    "pow": _power,
    "square": lambda body, input: _power(body, input, 2),
    "addcmul": _added(multiply),
    "addcdiv": _added(divide),
    "neg negative": _unary(None, integers.negate, "-{}"),
    "positive": _unary(None, None, "{}"),
    "abs absolute": _unary(None, integers.absolute, "abs({})"),
    "sign sgn": _unary("{}", integers.sign, "sign({})"),
    "floor": _unary(None, None, "floor({})"),
    "ceil": _unary(None, None, "ceil({})"),
    "round": _unary(None, None, "round({})"),
    "trunc fix": _unary(None, None, "trunc({})"),
    "frac": lambda body, input: floats.apply(body, "{0} - trunc({0})", input),
    "minimum": minimum,
    "maximum": maximum,
    "fmin": _binary(_both, integers.minimum, "select({0} <= {1} or {1} != {1}, {0}, {1})"),
    "fmax": _binary(_either, integers.maximum, "select({0} >= {1} or {1} != {1}, {0}, {1})"),
    "clamp clip": _clamp,
    "clamp_min": lambda body, input, min: _clamp(body, input, min=min),
    "clamp_max": lambda body, input, max: _clamp(body, input, max=max),
    "where": where,
    "masked_fill": lambda body, input, mask, value: where(
        body, mask, convert(body, value, input.dtype), input
    ),
    "eq": _comparison("=="),
    "ne not_equal": _comparison("!="),
    "lt less": less,
    "le less_equal": _comparison("<="),
    "gt greater": _comparison(">"),
    "ge greater_equal": _comparison(">="),
    "logical_and": logical_and,
    "logical_or": logical_or,
    "logical_xor": _logical(_differ),
    "logical_not": lambda body, input: body.boolean(f"not {convert(body, input, torch.bool).text}"),
    "bitwise_and": _binary(_both, integers.bitwise_and, None),
    "bitwise_or": _binary(_either, integers.bitwise_or, None),
    "bitwise_xor": _binary(_differ, integers.bitwise_xor, None),
    "bitwise_not": _unary("not {}", integers.bitwise_not, None),
    "bitwise_left_shift": _binary(None, integers.shift_left, None),
    "bitwise_right_shift": _binary(None, integers.shift_right, None),
    "isnan": _test("is_nan({})", False),
    "isinf": _test("abs({}) == inf", False),
    "isposinf": _test("{} == inf", False),
    "isneginf": _test("{} == -inf", False),
    "isfinite": _test("is_finite({})", True),
    "nan_to_num": _nan_to_num,
    "relu": _relu,
    "relu6": lambda body, input: floats.hardtanh(body, input, 0, 6),
    "hardtanh": floats.hardtanh,
    "leaky_relu": floats.leaky_relu,
    "elu": floats.elu,
    "gelu": floats.gelu,
    "softplus": floats.softplus,
    "lerp": floats.lerp,
    "clone": lambda body, input, *, memory_format=None: input,
}
