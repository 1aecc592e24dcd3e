"""torch's functions of floats, as kernel text with the same values and derivatives.

Both arms of a `select` are computed, so the one that is not taken must stay finite: its derivative
is multiplied by 0.
"""

import math
from collections.abc import Callable

import torch

from kiln.torch._flex.values import COMPUTED, Body, Operand, Scalar, common_dtype, convert

_BUILT_IN = "exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tanh sigmoid erf"
_SOFTPLUS = "select({0} > 0, {0}, 0) + log1p(exp(select({0} > 0, -{0}, {0})))"

FORMULAS = {name: name + "({0})" for name in _BUILT_IN.split()} | {
    "atanh": "0.5 * (log1p({0}) - log1p(-{0}))",
    "copysign": "copysign({0}, detach({1}))",
    "cosh": "0.5 * exp({0} * 0.5) * exp({0} * 0.5) + 0.5 * exp({0} * -0.5) * exp({0} * -0.5)",
    "log10": f"log({{0}}) * {1 / math.log(10)}",
    "logit": "log({0} / (1 - {0}))",
    "logsigmoid": "select({0} < 0, {0}, 0) - log1p(exp(select({0} < 0, {0}, -{0})))",
    "mish": f"{{0}} * tanh({_SOFTPLUS})",
    "reciprocal": "1 / {0}",
    "silu": "{0} * sigmoid({0})",
    "sinh": "0.5 * (expm1({0} * 0.5) - expm1({0} * -0.5)) * (exp({0} * 0.5) + exp({0} * -0.5))",
    "softsign": "{0} / (1 + abs({0}))",
    "tan": "sin({0}) / cos({0})",
    "true_divide": "{0} / {1}",
    "logaddexp": "select({0} == {1} and abs({0}) == inf, {0}, select({0} > {1}, {0}, {1}) "
    "+ log1p(exp(select({0} == {1} and abs({0}) == inf, 0, "
    "select({0} > {1}, {1} - {0}, {0} - {1})))))",
}


def apply(body: Body, template: str, *operands: Operand) -> Scalar:
    """Integers become the default float. A number is not rounded to 16 bits first."""
    dtype = common_dtype(*operands, 0.0)
    wide = torch.float32 if COMPUTED.get(dtype) == "f32" else dtype
    texts = [convert(body, x, dtype if type(x) is Scalar else wide).text for x in operands]
    return body.rounded(template.format(*texts), dtype)


def function(template: str) -> Callable[..., Scalar]:
    if "{1}" in template:
        return lambda body, input, other: apply(body, template, input, other)
    return lambda body, input: apply(body, template, input)


def gelu(body: Body, input: Operand, approximate: str = "none") -> Scalar:
    if approximate == "none":
        return apply(body, f"0.5 * {{0}} * (1 + erf({{0}} * {math.sqrt(0.5)}))", input)
    if approximate != "tanh":
        raise TypeError('\'approximate\' must be "none" or "tanh"')
    inner = f"{math.sqrt(2 / math.pi)} * ({{0}} + 0.044715 * {{0}} * {{0}} * {{0}})"
    return apply(body, f"0.5 * {{0}} * (1 + tanh({inner}))", input)


def softplus(body: Body, input: Operand, beta: Operand = 1, threshold: Operand = 20) -> Scalar:
    is_linear = "{0} * {1} > {2}"
    template = (
        f"select({is_linear}, {{0}}, log1p(exp(select({is_linear}, 0, {{0}} * {{1}}))) / {{1}})"
    )
    return apply(body, template, input, beta, threshold)


def elu(body: Body, input: Operand, alpha: Operand = 1) -> Scalar:
    return apply(body, "select({0} > 0, {0}, {1} * expm1(select({0} > 0, 0, {0})))", input, alpha)


def leaky_relu(body: Body, input: Operand, negative_slope: Operand = 0.01) -> Scalar:
    return apply(body, "select({0} > 0, {0}, {0} * {1})", input, negative_slope)


def hardtanh(body: Body, input: Operand, min_val: Operand = -1, max_val: Operand = 1) -> Scalar:
    template = "select({0} <= {1}, {1}, select({0} >= {2}, {2}, {0}))"
    return apply(body, template, input, min_val, max_val)


def lerp(body: Body, input: Operand, end: Operand, weight: Operand) -> Scalar:
    template = "select(abs({2}) < 0.5, {0} + {2} * ({1} - {0}), {1} - ({1} - {0}) * (1 - {2}))"
    return apply(body, template, input, end, weight)


_POWERS = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "sqrt({0})",
    -0.5: "rsqrt({0})",
    -1: "1 / {0}",
    -2: "1 / ({0} * {0})",
}


def power(body: Body, base: Operand, exponent: Operand) -> Scalar:
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return apply(body, _POWERS[exponent], convert(body, base, common_dtype(base, exponent)))
    if isinstance(base, int | float) and base == 2:
        return apply(body, "exp2({0})", convert(body, exponent, common_dtype(base, exponent)))
    return apply(body, "pow({0}, {1})", base, exponent)


def _fmod(body: Body, a: str, b: str) -> str:
    """Each step is exact, and takes a float's width of bits off the quotient. NaN if any stay."""
    size, rest = body.let(f"abs({b})"), body.let(f"select({a} < 0, -{a}, {a})")
    for _ in range(3):
        is_done = f"abs({rest}) < {size}"
        whole = body.let(f"detach(trunc({rest} / {size}))")
        rest = body.let(f"select({is_done}, {rest}, fma(-{whole}, {size}, {rest}))")
    rest = body.let(f"select({rest} < 0, {rest} + {size}, {rest})")
    return body.let(f"select(abs({rest}) <= {size}, select({a} < 0, -{rest}, {rest}), nan)")


def fmod(body: Body, a: Scalar, b: Scalar) -> Scalar:
    return body.rounded(_fmod(body, a.text, b.text), a.dtype)


def remainder(body: Body, a: Scalar, b: Scalar) -> Scalar:
    rest = _fmod(body, a.text, b.text)
    is_less = f"{rest} != 0 and ({rest} < 0) != ({b.text} < 0)"
    return body.rounded(f"select({is_less}, {rest} + {b.text}, {rest})", a.dtype)


def floor_divide(body: Body, a: Scalar, b: Scalar) -> Scalar:
    """Of the exact quotient, as in Python: 1 // 0.1 is 9."""
    rest = _fmod(body, a.text, b.text)
    is_less = f"{rest} != 0 and ({rest} < 0) != ({b.text} < 0)"
    whole = f"round(({a.text} - {rest}) / {b.text}) - {a.kind}({is_less})"
    return body.rounded(f"detach(select({b.text} == 0, {a.text} / {b.text}, {whole}))", a.dtype)


def truncating_divide(body: Body, a: Scalar, b: Scalar) -> Scalar:
    quotient = body.rounded(f"{a.text} / {b.text}", a.dtype)
    return body.rounded(f"detach(trunc({quotient.text}))", a.dtype)
