"""Each operation of a traced function means what it does in torch. No attention is compiled."""

import math
import random
import re

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import kiln
import kiln.torch
from kiln.torch._flex.operands import returned
from kiln.torch._flex.source import start_of
from kiln.torch._flex.tape import Recording, Tape
from kiln.torch._flex.traced import Traced
from kiln.torch._flex.values import STORED, Scalar, position

COUNT = 23
# Ties, whole numbers, halves and zeros, where roundings and derivatives differ.
SCORES = torch.tensor(
    [
        0,
        -0.0,
        1,
        -1,
        2,
        -2,
        0.5,
        -0.5,
        1.5,
        2.5,
        6,
        0.1,
        -0.3,
        0.7,
        -1.9,
        3.3,
        1e-4,
        25,
        -25,
        7,
        -7,
        0.9,
        3,
    ]
)


def trace(functions, device="cpu", count=COUNT):
    """The text of a kernel with an output for each function of (s, i, j), and its arguments."""
    recording, dtypes, stores = Recording(torch.empty(0, device=device).device), [], ""
    given = Scalar("s[e]", torch.float32, "f32"), position("i", count), position("j", count)
    tape = Tape(recording, True, 3 * len(functions), lambda body: given * len(functions))
    body, captures = tape.body, recording.captures
    for n, function in enumerate(functions):
        result = function(*(Traced(tape, 3 * n + i) for i in range(3)))
        result = tape.record("f", returned, ("f", result), None, start_of(function))
        result = tape.cell(result.entry).value
        dtypes.append(result.dtype)
        stores += f"y{n}[e] = {STORED[result.dtype]}({result.text})\n"
    outputs = [f"y{n}: out {STORED[dtype]}[count]" for n, dtype in enumerate(dtypes)]
    lines = body.returning(result).splitlines()[1:-2]
    text = f"""kernel traced({", ".join(["s: f32[count]", *captures.declarations, *outputs])}) {{
      each e in count {{
        let i, j = i32(e), i32(e) * 7 % {COUNT}
        {" ".join(lines)}
        {stores}
      }}
    }}"""
    return text, recording.arguments(recording.recipe()), dtypes


def in_torch(function, scores):
    indices = torch.arange(COUNT, device=scores.device)
    triples = zip(scores, indices, indices * 7 % COUNT, strict=True)
    return torch.stack([function(*(x.clone() for x in triple)) for triple in triples])


def functions_of(expressions, device):
    def on_device(x):
        return x.to(device)

    names = {
        "torch": torch,
        "F": F,
        "math": math,
        "np": np,
        "three": 3,
        "minus": -4,
        "half": 0.5,
        "huge": 2**40,
        "yes": True,
        "ids": on_device(torch.randint(-5, 5, (COUNT,))),
        "small": on_device(torch.randint(-128, 128, (COUNT,), dtype=torch.int8)),
        "octets": on_device(torch.randint(0, 256, (COUNT,), dtype=torch.uint8)),
        "words": on_device(torch.randint(-(2**31), 2**31, (COUNT,), dtype=torch.int32)),
        "flags": on_device(torch.rand(COUNT) < 0.5),
        "table": on_device(torch.randn(COUNT, 5)).requires_grad_(),
        "cube": on_device(torch.randn(3, COUNT, 4)),
        "level": on_device(torch.tensor([[1.0, 1, 1, 0]] * COUNT)),
        "brief": on_device(torch.randn(COUNT).bfloat16()),
        "halves": on_device(torch.randn(COUNT).half()),
        "wide": on_device(torch.randn(COUNT, dtype=torch.float64)),
        "gain": on_device(torch.tensor(1.5)).requires_grad_(),
        "on_host": torch.tensor(5, dtype=torch.int32),
        "embedding": on_device(torch.nn.Embedding(COUNT, 3)),
    }
    lines = [x.strip() for line in expressions.splitlines() for x in line.split(";") if x.strip()]
    return {line: eval(f"lambda s, i, j: {line}", names) for line in lines}, names


def in_groups(functions, size=16):
    names = list(functions)
    return [{x: functions[x] for x in names[at : at + size]} for at in range(0, len(names), size)]


def named(name):
    return lambda message: f"{name}: {message}"


def check_values(functions, scores):
    for group in in_groups(functions):
        text, arguments, dtypes = trace(group.values(), scores.device)
        results = [scores.new_empty(COUNT, dtype=dtype) for dtype in dtypes]
        with torch.no_grad():
            kiln.parse(text)(scores, *arguments, *results)
            for (name, function), result in zip(group.items(), results, strict=True):
                expected = in_torch(function, scores)
                assert_close(result, expected, equal_nan=True, msg=named(name))


INTEGERS = """
    (i - j) // 3; (i - j) // three; (i - j) // -3; (i - j) // minus; i // minus; i // three
    (i - j) % 3; (i - j) % three; (i - j) % -3; (i - j) % minus; i % minus; i % three
    (i - 9) // (2 * j - 21); (i - 9) % (2 * j - 21); 100 // (i + 1); -100 % (i + 1)
    (i - 9) % (j + 1); torch.fmod(i - j, 4); torch.div(i - j, 4, rounding_mode="trunc")
    i.div(-2, rounding_mode="floor"); i / 4; 7 / (i + 1); i / (j + 1); -i; +i; abs(i - j)
    (i - j).sign(); torch.rsub(i, 3, alpha=2); i * 1103515245 + j * 12345
    (i * 1103515245 + 12345) % 7; (i * huge) // three; i < huge; i - huge; i * 2**62
    (i * 2654435761 >> 13) & 15; i << 30; i << j * 3; (i - j) >> 1; 1 << i; i >> minus; i & j
    (i - j) | 5; i ^ -j; ~i; (i - j) & -4; (i - j) & 6; (i * huge) ^ -j; i ** 2; (i - j) ** three
    2 ** i; three ** i; 2 ** (i - j); (i % 3 - 1) ** (j - 9); i ** 0; i.clamp(3, 9); i.clamp(min=j)
    torch.clamp(i, max=4.5); i.clamp(9, 3); i.clamp_min(three); torch.min(i, j)
    torch.max(i - j, ids[i]); torch.minimum(i * huge, j); torch.where(i > j, i, -1)
    torch.where(i > j, huge, j) + 1; torch.add(i, j, alpha=three); i.floor(); i.square()
    F.relu(i - j); (i * huge).clamp(0, 9) * j; ids[i] % 3 * j; -(i - 2**31); abs(i - 2**31)
    (i - 2**31) // -1
"""
TYPES = """
    small[i] + small[j]; small[i] * 3; small[i] + i; small[i] + octets[i]; octets[i] - 200
    -octets[i]; octets[i] < 300; octets[i] > minus; ~octets[i]; abs(small[i]); small[i] // 7
    octets[i] % three; words[i] * 3; words[i] + i; words[i] * words[j]; i.int() * 2**30
    words[i] % minus; words[i] << 3; flags[i] + flags[j]; flags[i] * flags[j]; flags[i] + 1
    flags[i] * half; flags[i] < flags[j]; flags[i] & (i > j); flags[i] | yes; flags[i] ^ flags[j]
    ~flags[i]; flags[i] & i; flags[i] == True; torch.logical_and(i, s)
    torch.logical_or(i % 2, flags[i]); torch.logical_xor(i, j); i.logical_not(); (s * 3).long()
    (s * 3).int(); s.bool(); i.float(); i.double() / 3; (i * 20).to(torch.int8); s.half()
    (i - j).to(torch.uint8); s.to(brief.dtype); i.type_as(s)
    i.to(device=i.device, dtype=torch.int16); brief[i] * 0.1; brief[i] * brief[j]; brief[i] + s
    brief[i] * i; brief[i] + halves[i]; brief[i].exp(); (i * 257).bfloat16().float()
    brief[i] > half; wide[i] * s; wide[i] + 0.1; halves[i] / 3; i + 0.5; s * np.float64(0.25)
    np.int64(3) * i; i + on_host; gain * s; gain - s; gain / (i + 1); gain > s; on_host // (i + 1)
    on_host % (i + 1); on_host & i; on_host << i; on_host ** (i % 4); flags[0] | flags[i]
    i.new_ones((), dtype=torch.bool); s.new_zeros(()); s.new_full((), three); torch.full_like(i, 7)
    torch.ones_like(s); torch.zeros_like(i, dtype=torch.float64); i.new_tensor(2.5)
    s + torch.tensor(2); torch.where(flags[i], 1, 0.5); torch.where(flags[i], s, -math.inf)
    s.where(i > j, i); i == s; s.masked_fill(i > j, -float("inf"))
    torch.where(flags[i], flags[j], False); s + 1e300; (1 / s).isinf(); (s / s).isnan()
    (1 / s).isfinite(); (-1 / s).isneginf(); i.isnan(); i != j; i <= 4.5
"""
INDEXING = """
    ids[i]; ids[-i]; ids[i - j]; ids[ids[i]]; table[i, ids[j]]; table[i][j % 5]; table[i][-1]
    table[i, three]; table[i, minus]; cube[1][i][j % 4]; cube[i % 3, j, -2]; cube[:, i][2, 1]
    cube[..., i % 4][0, j]; table[i, 1:4][j % 3 - 3]; table[i, ::2][-1]; table[i][None][0, 2]
    ids[small[i].long() % 9]; ids[i.int()]; (table * 2).T[1, i]; embedding(i)[j % 3]
    table[i, ids[:3]].sum(); ids[cube[0, i].long()].sum(); torch.dot(table[i], table[j])
    table[i] @ table[j]; (table[i] * s).sum(-1); table[i].mean(); table[i].prod()
    (ids == i.unsqueeze(-1)).any(dim=-1); (ids <= i - 9).sum(); (table[i] > -1).all()
    table[i].max(); cube[:, i].amin(dim=0)[2]; cube[:, i].sum(1, keepdim=True)[2, 0]
    (brief[:4] * s).sum(); (small * i)[j]; (lambda a, b, c, d: a * b - c * d)(*cube[2, i])
    (table[i] - table[j]).norm(); torch.sum(input=table[i], axis=-1); i.type(torch.float64)
    s * 2 if torch.is_tensor(i) and isinstance(j, torch.Tensor) and not isinstance(j, int) else s
    i + table[i].size(0); i.view(1).squeeze(); s.reshape(())
"""
FLOATS = """
    s.exp(); torch.exp2(s); s.expm1(); s.log(); s.log2(); s.log10(); s.log1p(); s.sqrt(); s.rsqrt()
    s.sin(); s.cos(); s.tan(); s.sinh(); s.cosh(); s.tanh(); s.atanh(); s.sigmoid()
    torch.special.expit(s); s.erf(); s.logit(); s.reciprocal(); s.abs(); s.sign(); s.floor()
    s.ceil(); s.round(); s.trunc(); s.frac(); -s; F.relu(s); F.relu6(s); F.gelu(s)
    F.gelu(s, approximate="tanh"); F.silu(s); F.mish(s); F.elu(s, 0.5); F.softplus(s)
    F.softplus(s * 9, beta=2); F.logsigmoid(s); F.leaky_relu(s, 0.2); F.hardtanh(s); F.softsign(s)
    s ** 2; s ** three; s ** -1; s ** 0.5; s.abs() ** 1.7; 2 ** s; half ** s; (i + 1) ** (s / 9)
    torch.exp(i - j); s % 0.75; s % -2; torch.fmod(s, 0.3); s // 0.1; s // -2; (s * 1e9) % 0.7
    gain % (s + 9.5); s % math.inf; s.div(0.37, rounding_mode="trunc"); s.clamp(-1, 2)
    s.clamp(min=0); s.clamp(max=gain); s.clamp(2, -1); torch.maximum(s, i - 2)
    torch.minimum(s, gain); torch.logaddexp(s, gain); torch.copysign(s, i - j)
    torch.lerp(s, gain, 0.3); torch.addcmul(s, s, gain, value=2); torch.addcdiv(s, s, gain)
    s * s.detach(); (s / s).nan_to_num(2.0); torch.fmax(s, gain); (level[i] * s).amax()
    s * table[i % 4, ids[j]] * gain; (level[i] * s).norm()
"""


@pytest.mark.parametrize("expressions", ["INTEGERS", "TYPES", "INDEXING", "FLOATS"])
def test_values_and_dtypes_are_torchs(expressions, device):
    functions, _ = functions_of(globals()[expressions], device)
    check_values(functions, SCORES.to(device))


def random_integer(generator, depth):
    """Its numbers are near the ends of 32 bits, where a wrong bound would choose a narrow type."""
    if depth == 0:
        return generator.choice(["i", "j", "i", "j", "ids[j]", "small[i]", "words[i]"])
    a, b = (random_integer(generator, generator.randrange(depth)) for _ in range(2))
    number = generator.choice(
        ["three", "minus", "huge", "7", "-1", "2**26", "(2**31 - 9)", "-2**31"]
    )
    other, symbol = generator.choice([b, number]), generator.choice("+-*&|^")
    divisor = generator.choice([f"({b} | 3)", "three", "minus", "7", "(j + 1)"])
    forms = [
        *[f"({a} {symbol} {other})"] * 4,
        f"({number} {symbol} {a}.long())",
        f"({a} {generator.choice(['//', '%'])} {divisor})",
        f"({a} {generator.choice(['<<', '>>'])} {generator.choice(['j', '5', '28'])})",
        f"torch.{generator.choice(['minimum', 'maximum'])}({a}, {b})",
        f"torch.where({a} < {other}, {a}, {b})",
        f"torch.{generator.choice(['abs', 'neg', 'bitwise_not'])}({a})",
        f"ids[{a}.long() % 40 - 20]",
    ]
    return generator.choice(forms)


def test_random_integer_arithmetic_is_torchs():
    generator = random.Random(0)
    expressions = ";".join(random_integer(generator, 5) for _ in range(64))
    check_values(functions_of(expressions, "cpu")[0], SCORES)


def test_derivatives_are_torchs(device):
    functions, names = functions_of(FLOATS, device)
    leaves = [SCORES.to(device, copy=True).requires_grad_(), names["gain"], names["table"]]
    for group in in_groups(functions):
        text, arguments, _ = trace(group.values(), device)
        results = kiln.torch.differentiable(kiln.parse(text))(leaves[0], *arguments)
        for (name, function), result in zip(group.items(), results, strict=True):
            expected = in_torch(function, leaves[0])
            # torch has no derivative of a floor division.
            if not expected.requires_grad or "//" in name:
                continue
            options = {"retain_graph": True, "materialize_grads": True}
            ours = torch.autograd.grad(result.sum(), leaves, **options)
            theirs = torch.autograd.grad(expected.sum(), leaves, **options)
            is_defined = theirs[0].isfinite() & expected.isfinite()
            assert is_defined.sum() >= 5, name
            ours, theirs = ((x[0][is_defined], *x[1:]) for x in (ours, theirs))
            assert_close(ours, theirs, atol=1e-5, rtol=1e-5, msg=named(name))


def test_an_operation_in_place_keeps_the_dtype_and_changes_each_alias(device):
    def function(s, i, j):
        alias, narrow = i, j.int()
        alias += 3
        narrow *= 2**28
        s *= narrow
        shown = i > j
        shown &= j > 2
        return torch.where(shown, s.clamp_(min=0), i)

    check_values({"function": function}, SCORES.to(device))


def test_no_grad_stops_a_gradient():
    def function(s, i, j):
        with torch.no_grad():
            factor = s * 2
        return s * factor

    scores = SCORES.clone().requires_grad_()
    text, arguments, _ = trace([function])
    kiln.torch.differentiable(kiln.parse(text))(scores, *arguments).sum().backward()
    assert_close(scores.grad, 2 * SCORES)


def test_an_index_outside_a_tensor_reads_zero(device):
    table = torch.arange(1.0, 13, device=device).view(3, 4)
    functions = [lambda s, i, j: table[1][i - 11], lambda s, i, j: table[(i - 11) * 2**32, 0]]
    text, arguments, _ = trace(functions, device)
    near, far = torch.empty(2, COUNT, device=device)
    kiln.parse(text)(SCORES.to(device), *arguments, near, far)
    assert near.tolist() == [0] * 7 + [5, 6, 7, 8] * 2 + [0] * 8
    assert far.tolist() == [0] * 11 + [1] + [0] * 11


def test_the_text_has_literals_but_no_captured_number_or_length():
    def text_for(number, count):
        table = torch.zeros(count, 3)
        functions = [
            lambda s, i, j: (i - j + 1 <= number) & (number * 1 >= 2 * j),
            lambda s, i, j: torch.clamp(i, min=0, max=number) + i.clamp(number, 1),
            lambda s, i, j: (
                table[i + number, number % 3] * (number / 2) + i // (abs(number) + 1) % 16
            ),
        ]
        return trace(functions, count=count)[0]

    texts = {text_for(number, count) for number in (0, 1, 2, 16, -7) for count in (1, 3, 100000)}
    assert len(texts) == 1
    assert re.findall(r"i32\((\d+)\)", texts.pop()) == ["1", "2", "0", "1", "0", "16"]


def test_indices_stay_in_i32_until_they_would_overflow():
    def function(s, i, j):
        return (i * j + 5) // 3 <= j

    assert "i64" not in trace([function], count=40000)[0]
    assert "i64(i) * i64(j)" in trace([function], count=50000)[0]


def test_numbers_that_the_kernel_has_no_room_for_are_compiled_in():
    def function(s, i, j):
        return sum((i > n) * n for n in range(60))

    check_values({"function": function}, SCORES)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@torch.library.custom_op("flex_test::tanh", mutates_args=())
def other_tanh(x: torch.Tensor) -> torch.Tensor:
    return x * 2


VECTOR = torch.zeros(300)
REFUSED = [
    (lambda s, i, j: s if i > j else -s, "control flow cannot depend on a traced value"),
    (lambda s, i, j: i > 2 and j > 2, "control flow"),
    (lambda s, i, j: s + min(i, 4), "use torch.where, torch.minimum"),
    (lambda s, i, j: s + i.item(), "a traced value has no Python value"),
    (lambda s, i, j: s + [1, 2][i], "no Python value"),
    (lambda s, i, j: s + (i in {1, 2}), "no Python value"),
    (lambda s, i, j: s + math.log(i), "no Python value"),
    (lambda s, i, j: s + np.ones(3)[i], "no Python value"),
    (lambda s, i, j: VECTOR[i : i + 2].sum(), "no Python value"),
    (lambda s, i, j: VECTOR[None][i * 0][torch.tensor(2) :][j], "bounds cannot be tensors"),
    (lambda s, i, j: torch.lgamma(s), "'torch.lgamma' cannot be traced"),
    (lambda s, i, j: s.cumsum(0), "'Tensor.cumsum' cannot be traced"),
    (lambda s, i, j: torch.rand_like(s), "'torch.rand_like' cannot be traced"),
    (lambda s, i, j: torch.ops.flex_test.tanh(s), "'flex_test.tanh' cannot be traced"),
    (lambda s, i, j: Reversed.apply(s), "an autograd.Function cannot be traced"),
    (lambda s, i, j: s.round(decimals=2), "cannot trace 'round': .*'decimals'"),
    (lambda s, i, j: s & i, "cannot trace 'and': torch does not define it for torch.float32"),
    (lambda s, i, j: s + None, "it takes tensors and numbers, but got NoneType"),
    (lambda s, i, j: i // 0, "an integer is divided by 0"),
    (lambda s, i, j: i.add_(s), "does not fit the tensor that it changes"),
    (lambda s, i, j: torch.where(i, s, s), "its condition must be a bool"),
    (lambda s, i, j: VECTOR[s], "an index must be a signed integer, but is torch.float32"),
    (lambda s, i, j: VECTOR[i > j], "but is torch.bool"),
    (lambda s, i, j: VECTOR[i, j], r"too many indices for the shape \[300\]"),
    (lambda s, i, j: VECTOR.add_(s), "would write a traced value into a real tensor"),
    (lambda s, i, j: (VECTOR * s).sum(), "from 1 to 256 elements, but got 300"),
    (lambda s, i, j: VECTOR.to("meta")[i], "a captured tensor is on meta, but 'query' on cpu"),
    (lambda s, i, j: VECTOR.cfloat()[i], "cannot read a tensor of torch.complex64"),
    (lambda s, i, j: VECTOR * s, r"must return one element, but its result has the shape \[300\]"),
    (lambda s, i, j: VECTOR[i] + VECTOR.zero_()[j], "read here is later changed in place"),
    (lambda s, i, j: None, "must return a tensor, but returned NoneType"),
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_what_cannot_be_traced_is_an_error_at_its_line(function, message):
    where = re.escape(f"{__file__}:{function.__code__.co_firstlineno}: flex_attention: ")
    with pytest.raises(kiln.CompileError, match=f"{where}.*{message}.*\n.* \\| \\(lambda s, i, j"):
        trace([function])


def test_a_value_from_an_earlier_trace_is_refused():
    kept = []

    def function(s, i, j):
        kept.append(i)
        return s + kept[0]

    trace([function])
    with pytest.raises(kiln.CompileError, match="kept from another function or call"):
        trace([function])
