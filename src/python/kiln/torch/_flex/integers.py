"""Operations on integers of one dtype, each with the bounds of its result.

The bounds keep int64 arithmetic in i32 where that gives the same value.
"""

import torch

from kiln.torch._flex.values import RANGES, STORED, Body, Scalar, as_kind, convert, kind_of


def shared_kind(*operands: Scalar) -> str:
    return "i64" if any(x.kind == "i64" for x in operands) else operands[0].kind


def _result(
    body: Body, template: str, operands: tuple[Scalar, ...], span: tuple[int, ...], is_natural: bool
) -> Scalar:
    """The exact result lies within `span`. If that does not fit the dtype, it wraps."""
    dtype = operands[0].dtype
    low, high = min(span), max(span)
    least, most = RANGES[dtype]
    if low < least or high > most:
        low, high, is_natural = least, most, False
    kind = kind_of(dtype, low, high)
    wide = shared_kind(*operands) if kind == "i32" else kind
    text = template.format(*[as_kind(x, wide) for x in operands], kind=wide)
    text = body.let(text if wide == kind else f"{kind}({text})")
    return Scalar(text, dtype, kind, low, high, is_natural or least == 0)


def add(body: Body, a: Scalar, b: Scalar) -> Scalar:
    span = a.low + b.low, a.high + b.high
    return _result(body, "{} + {}", (a, b), span, a.is_natural and b.is_natural)


def subtract(body: Body, a: Scalar, b: Scalar) -> Scalar:
    return _result(body, "{} - {}", (a, b), (a.low - b.high, a.high - b.low), False)


def multiply(body: Body, a: Scalar, b: Scalar) -> Scalar:
    span = a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high
    return _result(body, "{} * {}", (a, b), span, a.is_natural and b.is_natural)


def negate(body: Body, a: Scalar) -> Scalar:
    return _result(body, "0 - {}", (a,), (-a.high, -a.low), False)


def absolute(body: Body, a: Scalar) -> Scalar:
    return _result(body, "abs({})", (a,), (0, max(-a.low, a.high)), True)


def sign(body: Body, a: Scalar) -> Scalar:
    return _result(body, "{kind}({0} > 0) - {kind}({0} < 0)", (a,), (-1, 1), a.is_natural)


def minimum(body: Body, a: Scalar, b: Scalar) -> Scalar:
    span = min(a.low, b.low), min(a.high, b.high)
    return _result(body, "min({}, {})", (a, b), span, a.is_natural and b.is_natural)


def maximum(body: Body, a: Scalar, b: Scalar) -> Scalar:
    span = max(a.low, b.low), max(a.high, b.high)
    return _result(body, "max({}, {})", (a, b), span, a.is_natural or b.is_natural)


def select(body: Body, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    template, span = f"select({condition.text}, {{}}, {{}})", (a.low, a.high, b.low, b.high)
    return _result(body, template, (a, b), span, a.is_natural and b.is_natural)


# Of a division that truncates, whether the floor is one less.
_ROUNDS_DOWN = "{0} % {1} != 0 and ({0} % {1} < 0) != ({1} < 0)"


def _quotients(a: Scalar, b: Scalar) -> tuple[int, ...]:
    if b.low > 0:
        return a.low // b.low, a.low // b.high, -(-a.high // b.low), -(-a.high // b.high)
    size = max(-a.low, a.high)
    return (0 if a.is_natural and b.is_natural else -size), size


def truncating_divide(body: Body, a: Scalar, b: Scalar) -> Scalar:
    return _result(body, "{} / {}", (a, b), _quotients(a, b), a.is_natural and b.is_natural)


def floor_divide(body: Body, a: Scalar, b: Scalar) -> Scalar:
    if a.is_natural and b.is_natural:
        return truncating_divide(body, a, b)
    is_less = "{0} % {1} < 0" if b.is_natural else _ROUNDS_DOWN
    return _result(body, f"{{0}} / {{1}} - {{kind}}({is_less})", (a, b), _quotients(a, b), False)


def _remainders(a: Scalar, b: Scalar) -> tuple[int, ...]:
    size = max(-b.low, b.high) - 1
    # A divisor of 0 leaves `a`.
    return (-size, size) if b.low > 0 or b.high < 0 else (-size, size, a.low, a.high)


def fmod(body: Body, a: Scalar, b: Scalar) -> Scalar:
    span = (0, max(_remainders(a, b))) if a.is_natural else _remainders(a, b)
    return _result(body, "{} % {}", (a, b), span, a.is_natural)


def remainder(body: Body, a: Scalar, b: Scalar) -> Scalar:
    if a.is_natural and b.is_natural:
        return fmod(body, a, b)
    is_less = "{0} % {1} < 0" if b.is_natural else _ROUNDS_DOWN
    span = (0, b.high - 1) if b.low > 0 else _remainders(a, b)
    template = f"{{0}} % {{1}} + select({is_less}, {{1}}, 0)"
    return _result(body, template, (a, b), span, b.is_natural and b.low > 0)


def _same_bits(a: Scalar, b: Scalar) -> tuple[int, int]:
    bits = max(a.high, b.high, ~a.low, ~b.low).bit_length()
    return (0 if min(a.low, b.low) >= 0 else -1 << bits), (1 << bits) - 1


def bitwise_and(body: Body, a: Scalar, b: Scalar) -> Scalar:
    limits = [x.high for x in (a, b) if x.low >= 0]
    span = (0, min(limits)) if limits else _same_bits(a, b)
    return _result(body, "{} & {}", (a, b), span, a.is_natural or b.is_natural)


def bitwise_or(body: Body, a: Scalar, b: Scalar) -> Scalar:
    return _result(body, "{} | {}", (a, b), _same_bits(a, b), a.is_natural and b.is_natural)


def bitwise_xor(body: Body, a: Scalar, b: Scalar) -> Scalar:
    return _result(body, "{} ^ {}", (a, b), _same_bits(a, b), a.is_natural and b.is_natural)


def bitwise_not(body: Body, a: Scalar) -> Scalar:
    return _result(body, "~{}", (a,), (~a.high, ~a.low), False)


def shift_left(body: Body, a: Scalar, b: Scalar) -> Scalar:
    count = min(max(b.high, 0), 64)
    return _result(body, "{} << {}", (a, b), (a.low << count, a.high << count, 0), a.is_natural)


def shift_right(body: Body, a: Scalar, b: Scalar) -> Scalar:
    count = min(max(b.low, 0), 64)
    return _result(body, "{} >> {}", (a, b), (a.low >> count, a.high >> count, 0), a.is_natural)


def power(body: Body, a: Scalar, b: Scalar) -> Scalar:
    """By squaring. A negative exponent gives 0 unless `a` is 1 or -1."""
    kind = STORED[a.dtype]
    base, exponent = as_kind(a, kind), convert(body, b, torch.int64).text
    # Of a greater exponent only the parity matters, unless the result overflows.
    bits = body.let(f"select({exponent} > 127, 126 + ({exponent} & 1), {exponent})")
    result, square = f"{kind}(1)", base
    for bit in range(7):
        result = body.let(f"select({bits} & {1 << bit} != 0, {result} * {square}, {result})")
        square = body.let(f"{square} * {square}")
    return body.any_value(f"select({exponent} < 0 and abs({base}) != 1, 0, {result})", a.dtype)
