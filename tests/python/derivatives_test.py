"""Derived gradients, against torch's autograd in f64."""

import pytest
import torch
from helpers import run_python
from support.program import Program, binary_path

import kiln
from kiln.torch import differentiable


def check(text, oracle, *shapes, device, dtype=torch.float64, tolerance=1e-11, make=torch.randn):
    """`shapes` may also hold tensors, which are used as they are."""
    function = differentiable(kiln.parse(text, "k") if isinstance(text, str) else text)
    given = [x if torch.is_tensor(x) else make(x, dtype=torch.float64).to(dtype) for x in shapes]

    def results(run, convert):
        inputs = [convert(x).requires_grad_() if x.is_floating_point() else x for x in given]
        outputs = run(*(x.to(device) for x in inputs))
        outputs = [
            y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y.requires_grad
        ]
        seeds = [
            torch.arange(y.numel()).mul(1.7).cos().bfloat16().view(y.shape).to(y) for y in outputs
        ]
        wanted = [x for x in inputs if x.requires_grad]
        gradients = torch.autograd.grad(outputs, wanted, seeds, materialize_grads=True)
        return [y.detach().double() for y in (*outputs, *gradients)]

    expected = results(oracle, lambda x: x.double().clone())
    for ours, theirs in zip(results(function, torch.clone), expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def elementwise(expression, functions=""):
    return f"""{functions}
    kernel k(p: f64[*n], q: f64[*n], y: out f64[*n]) {{
      each i in n {{ let a, b = p[i], q[i]; y[i] = {expression} }}
    }}"""


ANYWHERE = {
    "-a + b - a * b": lambda a, b: -a + b - a * b,
    "a / b": torch.div,
    "fma(a, b, a)": lambda a, b: a * b + a,
    "abs(a) * sign(b)": lambda a, b: a.abs() * b.sign(),
    "min(a, b) * max(a, 2 * b)": lambda a, b: a.minimum(b) * a.maximum(2 * b),
    "clamp(a, b, 0.5)": lambda a, b: a.clamp(b, torch.full_like(b, 0.5)),
    "select(a > b, a * a, b)": lambda a, b: torch.where(a > b, a * a, b),
    "floor(a) * b + ceil(b) * a + trunc(a) + round(b) + f64(i32(a))": lambda a, b: (
        a.floor() * b + b.ceil() * a + 2 * a.trunc() + b.round()
    ),
    "copysign(a, b)": torch.copysign,
    "exp(a) * exp2(b) + expm1(a * b)": lambda a, b: a.exp() * b.exp2() + (a * b).expm1(),
    "sigmoid(a) * tanh(b) + erf(a + b)": lambda a, b: a.sigmoid() * b.tanh() + (a + b).erf(),
    "sin(a) * cos(b)": lambda a, b: a.sin() * b.cos(),
    "a * detach(b * a)": lambda a, b: a * (b * a).detach(),
    "derivative(fn(t) => sin(t * a) * b, a)": lambda a, b: (a * a).cos() * a * b,
    "derivative(fn(t) => derivative(sin, t * b), a)": lambda a, b: -(a * b).sin() * b,
}
POSITIVE = {
    "sqrt(a) * rsqrt(b)": lambda a, b: a.sqrt() * b.rsqrt(),
    "log(a) * log2(b) + log1p(a)": lambda a, b: a.log() * b.log2() + a.log1p(),
    "pow(a, b)": torch.pow,
}


@pytest.mark.parametrize("expression", [*ANYWHERE, *POSITIVE])
def test_each_operation_and_function(expression, device):
    oracle, make = (
        (ANYWHERE | POSITIVE)[expression],
        torch.rand if expression in POSITIVE else torch.randn,
    )
    check(elementwise(expression), oracle, (5, 7), (5, 7), device=device, make=make)


def test_kinks_follow_torch(device):
    a, b = torch.tensor([[0.0, 1, 0, -1, 2], [0, 1, 2, -1, 0]], dtype=torch.float64)
    check(
        elementwise(
            "abs(a) + max(a, b) + 3 * min(a, b) + 7 * clamp(a, -1, 1) + pow(abs(a), abs(b) * 2)"
        ),
        lambda a, b: (
            a.abs()
            + a.maximum(b)
            + 3 * a.minimum(b)
            + 7 * a.clamp(-1, 1)
            + a.abs() ** (b.abs() * 2)
        ),
        a,
        b,
        device=device,
    )


def test_a_second_derivative_where_the_first_is_0(device):
    zeros = torch.zeros(2, dtype=torch.float64)
    text = elementwise("derivative(fn(t) { let u = sin(t); return u * u }, a) + b")
    check(text, lambda a, b: (2 * a).sin() + b, zeros, 2, device=device)


def test_what_a_select_leaves_out_may_be_nan(device):
    check(
        elementwise("select(a > 0, log(a) * sqrt(a), b)"),
        lambda a, b: torch.where(a > 0, a.abs().log() * a.abs().sqrt(), b),
        9,
        9,
        device=device,
    )


def test_a_declared_derivative_stands_for_the_function(device):
    declared = """fn quantize(x: f64, step: f64) -> f64 => round(x / step) * step
                  derivative quantize(x: f64, step: f64) { return 1, 0 }"""
    check(
        elementwise("quantize(a, 0.25) * b", declared),
        lambda a, b: (a + ((a * 4).round() / 4 - a).detach()) * b,
        9,
        9,
        device=device,
    )


def test_a_default_argument_and_another_overload_keep_their_gradients(device):
    declared = """fn g(x: f64, s: f64 = 2 * x) -> f64 => x * s
                  derivative g(x: f64, s: f64) { return s, x }
                  fn g(x: f64, y: f64, z: f64) => x * y * z"""
    text = elementwise("g(a) + g(a, b, b)", declared)
    check(text, lambda a, b: 2 * a * a + a * b * b, 9, 9, device=device)


def test_branches_and_loops_of_every_kind(device):
    functions = """fn f(a: f64, b: f64) {
      var sum, top, u, v, last = a, -b, a, b, f64(0)
      for j in 0..5 {
        if j % 2 == 0 { for l in 1..3 { sum = fma(b, sin(a * f64(j * l)), sum) } } else { sum -= b }
        top = max(top, cos(a * f64(j)) * b)
      }
      for j in 7..1 by -2 {
        if u > v { u, v = v * 0.9, sin(u) } else { u = u * v + f64(j) / 8 }
        last = u * a
      }
      for j in 3..3 { v *= a }
      return sum * top + u * v + last
    }"""

    def oracle(a, b):
        total, top, u, v = a, -b, a, b
        for j in range(5):
            total = total + (b * ((a * j).sin() + (a * j * 2).sin()) if j % 2 == 0 else -b)
            top = top.maximum((a * j).cos() * b)
        for j in (7, 5, 3):
            u, v = torch.where(u > v, v * 0.9, u * v + j / 8), torch.where(u > v, u.sin(), v)
        return total * top + u * v + u * a

    check(elementwise("f(a, b)", functions), oracle, 40, 40, device=device)


def test_reductions_between_stages_and_a_0_d_output(device):
    text = """kernel k(x: f64[*n], gain: f64[], y: out f64[*n], loss: each out f64[]) {
      scratch squares: f64[*n]
      let g = exp(gain[])
      each i in n { squares[i] = x[i] * x[i] * g; reduce top = max(x[i]); reduce low = min(x[i]) }
      each i in n { reduce total = sum(squares[i]) }
      each i in n { y[i] = (x[i] - top) / sqrt(total) + squares[i] }
      loss[] = total * low / f64(n)
    }"""

    def oracle(x, gain):
        squares = x * x * gain.exp()
        return (x - x.amax()) / squares.sum().sqrt() + squares, squares.mean() * x.amin()

    tied = torch.tensor([[2.0, -1, 2], [0.5, -1, 2]], dtype=torch.float64)
    for x in ((3, 2000), tied):
        check(text, oracle, x, (), device=device)


def test_blocks(device):
    text = """kernel k(x: f64[n], like: bool[m], y: out f64[n], scales: out f64[m]) {
      each i, block in n by 8 {
        let scale = block_max(abs(x[i]))
        scales[block] = scale
        y[i] = x[i] / scale - block_sum(x[i])
      }
    }"""

    def oracle(x, like):
        x = x.view(-1, 8)
        scales = x.abs().amax(1, keepdim=True)
        return (x / scales - x.sum(1, keepdim=True)).flatten(), scales.flatten()

    check(text, oracle, 24, torch.ones(3, dtype=torch.bool), device=device)


GATHER = """
kernel k<T: float>(table: T[size], ids: i64[n], w: T[n | 1], y: out T[n], z: out T[size]) {
  each i in n { y[i] = table[ids[i]] * w[i] }
  scratch sums: f64[size]
  each i in n { atomic_add(sums[ids[i]], f64(y[i] * w[i])) }
  each i in size { z[i] = T(sums[i]) }
}"""


def gather(table, ids, w):
    y = table[ids] * w
    return y, torch.zeros_like(table).index_add(0, ids, y * w)


@pytest.mark.parametrize("weights", [1, 50])
def test_gathers_scatters_an_output_that_is_read_and_an_axis_that_repeats(weights, device):
    check(GATHER, gather, 7, torch.randint(6, (50,)), weights, device=device)


@pytest.mark.parametrize("stage", ["each", "grid"])
def test_a_read_past_an_axis_that_repeats_has_no_gradient(stage, device):
    text = f"""kernel k(x: f64[n], w: f64[n | 1], y: out f64[n]) {{
      {stage} i in n {{ y[i] = x[i] * w[i + 1] }}
    }}"""
    check(text, lambda x, w: x * torch.cat([w, w, w * 0]), 3, 1, device=device)


def test_16_bit_gradients_are_summed_in_f32(device):
    table = torch.ones(1, dtype=torch.bfloat16, device=device, requires_grad=True)
    ids = torch.zeros(4096, dtype=torch.int64, device=device)
    y, _ = differentiable(kiln.parse(GATHER))(table, ids, torch.ones_like(table).detach())
    y.backward(torch.ones_like(y))
    assert table.grad.item() == 4096


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_deterministic_sums_are_the_same_in_any_order(dtype, device):
    function = differentiable(kiln.parse(GATHER))
    ids = torch.randint(3, (100_000,), device=device)
    w = torch.randn(100_000, dtype=dtype, device=device) * 1e-20 ** ids.clamp(max=1)
    gradients = []
    for order in (torch.arange(len(ids)), torch.randperm(len(ids))):
        table = torch.ones(4, dtype=dtype, device=device, requires_grad=True)
        function(table, ids[order], w[order])[0].sum().backward()
        gradients.append(table.grad)
    assert torch.equal(*gradients)
    exact = torch.zeros(4, dtype=torch.float64).index_add(0, ids.cpu(), w.double().cpu())
    torch.testing.assert_close(
        gradients[0].cpu(), exact.to(dtype), atol=0, rtol=1e-6 if dtype == torch.float32 else 1e-12
    )


@pytest.mark.usefixtures("deterministic")
def test_so_are_the_sums_that_the_forward_kernel_makes_in_scratch(device):
    function = differentiable(
        kiln.parse("""kernel k(x: f32[n], y: out f32[n]) {
          scratch total: f32[1]
          each i in n { atomic_add(total[0], exp(x[i])) }
          each i in n { y[i] = exp(x[i]) / total[0] }
        }""")
    )
    x, seed = torch.randn(2, 100_000, device=device)

    def gradient(order, run):
        own = x[order].requires_grad_()
        return torch.autograd.grad(run(own), own, seed[order])[0][order.argsort()]

    order = torch.randperm(len(x))
    assert torch.equal(gradient(order, function), gradient(order.flip(0), function))
    exact = gradient(order, lambda x: x.double().softmax(0).float())
    torch.testing.assert_close(gradient(order, function), exact, rtol=1e-5, atol=1e-10)


LAYER_NORM = """kernel k<T: f32 | f64>(x: T[m, n], w: T[n], shift: T[], y: out T[m, n]) {
  let eps = exp(shift[])
  grid i in ceil_div(m, 4) {
    let rows = i * 4 + row_index(4)
    var sum, squares, top = T(0), T(0), T(-inf)
    for j in 0..n by 16 {
      let columns = j + column_index(16)
      sum += x[rows, columns]
      squares += row_sum(x[rows, columns] * x[rows, columns])
      top = max(top, row_max(select(columns < n, x[rows, columns], -inf)))
    }
    let mean = row_sum(sum) / T(n)
    let scale = rsqrt(squares / T(n) - mean * mean + eps)
    for j in 0..n by 16 {
      let columns = j + column_index(16)
      var v = (x[rows, columns] - mean) * scale
      let weight = w[columns]
      if v > 0 { v = sqrt(v) * weight } else { v *= top }
      y[rows, columns] = v
    }
  }
}"""


def layer_norm(x, w, shift):
    v = (x - x.mean(1, True)) * (x.var(1, correction=0, keepdim=True) + shift.exp()).rsqrt()
    return torch.where(v > 0, v.abs().sqrt() * w, v * x.amax(1, True))


def test_a_grid_of_rows_with_partial_tiles(device):
    check(LAYER_NORM, layer_norm, (7, 37), 37, (), device=device)


@pytest.mark.usefixtures("deterministic")
def test_the_same_in_deterministic_mode(device):
    check(LAYER_NORM, layer_norm, (7, 37), 37, (), device=device)


def test_halves_of_a_row_transposes_and_columns(device):
    text = """kernel k(x: f64[m, n], y: out f64[m, n], t: out f64[n, m]) {
      let half = i32(n) / 2
      grid p in 1 {
        let rows, c = row_index(8), column_index(4)
        let low, high = x[rows, c where c < half], x[rows, half + c]
        y[rows, c where c < half] = low * column_sum(high)
        y[rows, half + c] = broadcast(row_min(select(c < half, low, inf)), 8, 4) - high
        t[row_index(8), column_index(8)] = transpose(exp(x[rows, column_index(8)]))
      }
    }"""

    def oracle(x):
        low, high = x.chunk(2, 1)
        return torch.cat([low * high.sum(0), low.amin(1, True) - high], 1), x.exp().T

    check(text, oracle, (5, 6), device=device)


def rows(body):
    return f"""kernel k(x: f64[const m, const n], picks: i64[m, n], y: out f64[m, n]) {{
      grid p in 1 {{
        let r, c = row_index(m), column_index(n)
        let t, at = x[r, c], picks[r, c]
        y[r, c] = {body}
      }}
    }}"""


def recurrence(x, _):
    states = [x[:, 0]]
    for column in x.T[1:]:
        states.append(column.sin() * states[-1] + column)
    return torch.stack(states, 1)


REARRANGED = {
    "t[r, at] * t[r + 1, 6 - c]": lambda x, at: (
        x.gather(1, at) * torch.cat([x[1:], x[:1] * 0]).flip(1)
    ),
    "t[at % 3, (c + r) % 7] * t[2, 3]": lambda x, at: (
        x[at % 3, (torch.arange(7) + torch.arange(5)[:, None]).to(at) % 7] * x[2, 3]
    ),
    "scatter_add(t * t, r, at, m, n) / f64(columns_of(t))": lambda x, at: (
        torch.zeros_like(x).scatter_add(1, at, x * x) / 7
    ),
    "row_cumsum(t) * column_cumsum(t)": lambda x, _: x.cumsum(1) * x.cumsum(0),
    "row_scan({a = sin(t), b = t}, fn(f, g) => {a = f.a * g.a, b = f.b * g.a + g.b}).b": recurrence,
    "t * row_reduce(t, fn(a, b) => a * b) + t[column_argmax(t), c]": lambda x, _: (
        x * x.prod(1, True) + x.amax(0)
    ),
    "(fn() { let mean, variance = row_mean_variance(t) return (t - mean) / variance })()": (
        lambda x, _: (x - x.mean(1, True)) / x.var(1, correction=0, keepdim=True)
    ),
}


@pytest.mark.parametrize("body", REARRANGED)
def test_slices_scans_and_reductions_with_a_combiner(body, device):
    check(rows(body), REARRANGED[body], (5, 7), torch.randint(7, (5, 7)), device=device)


def test_while_loops(device):
    functions = """fn f(a: f64, b: f64) {
      var u, sum, j = abs(a) + 0.1, f64(0), 0
      while u < 3 { u = u * 1.7 + sin(u * b) / 20 }
      while f64(j) < 4 * a { sum += sin(b * f64(j)) * a; j += 1 }
      return u * sum + u
    }"""

    def one(a, b):
        u, total, j = a.abs() + 0.1, 0, 0
        while u < 3:
            u = u * 1.7 + (u * b).sin() / 20
        while j < 4 * a:
            total, j = total + (b * j).sin() * a, j + 1
        return u * total + u

    def oracle(a, b):
        return torch.stack([one(*pair) for pair in zip(a, b, strict=True)])

    check(elementwise("f(a, b)", functions), oracle, 40, 40, device=device)


def test_a_while_loop_over_a_tile(device):
    body = """(fn() {
      var u = t
      while column_max(row_max(abs(u))) > 0.3 { u = sin(u) / 2 }
      return u
    })()"""

    def oracle(x, _):
        while x.abs().max() > 0.3:
            x = x.sin() / 2
        return x

    check(rows(body), oracle, (5, 7), torch.zeros(5, 7, dtype=torch.int64), device=device)


def test_products(device):
    text = """kernel k<T: bf16 | f32>(a: T[m, d], b: T[n, d], c: out T[m, n]) {
      grid i in ceil_div(m, 32), j in ceil_div(n, 32) {
        var sum = f32(0)
        for from in 0..d by 16 {
          let depth = from + column_index(16)
          sum += dot(a[i * 32 + row_index(32), depth], transpose(b[j * 32 + row_index(32), depth]))
        }
        let result = fast_tanh(sum / 8) + fast_log2(fast_exp2(sum / 8) + 1)
        c[i * 32 + row_index(32), j * 32 + column_index(32)] = T(result)
      }
    }"""

    def oracle(a, b):
        s = a @ b.T / 8
        return s.tanh() + (s.exp2() + 1).log2()

    for dtype, tolerance in ((torch.float32, 2e-3), (torch.bfloat16, 2e-2)):
        check(text, oracle, (40, 24), (50, 24), device=device, dtype=dtype, tolerance=tolerance)


def test_rows_and_columns_outside_a_product_may_be_nan(device):
    text = """kernel k(x: f32[m, 8], w: f32[8, n], y: out f32[m, n]) {
      grid i in 1 {
        let a, b = x[row_index(16), column_index(8)], w[row_index(8), column_index(16)]
        y[row_index(16), column_index(16)] =
            dot(a / sqrt(row_sum(a * a)), b / sqrt(column_sum(b * b)))
      }
    }"""
    options = {"device": device, "dtype": torch.float32, "tolerance": 1e-5}
    check(text, lambda x, w: x / x.norm(2, 1, True) @ (w / w.norm(2, 0)), (5, 8), (8, 3), **options)


def test_the_librarys_rows(device):
    options = {"device": device, "dtype": torch.float32, "tolerance": 1e-5}
    check(kiln.kernel("softmax"), lambda x: x.softmax(1), (3, 2500), **options)
    check(
        kiln.kernel("rms_norm"),
        lambda x, w: torch.nn.functional.rms_norm(x, [2500], w, 1e-6),
        (3, 2500),
        2500,
        **options,
    )


MAP = """
fn map(x: f64[n], y: out f64[n], f: fn) { each i in n { y[i] = f(x[i]) } }
derivative map(x: f64[n], y: f64[n], f: fn, grad_y: f64[n], grad_x: out f64[n]) {
  each i in n { grad_x[i] = grad_y[i] * derivative(f, x[i]) }
  if wants_gradient(f, f64(0)) { each i in n { backpropagate(f, grad_y[i], x[i]) } }
}
"""


def test_a_declared_pass_reaches_what_a_function_has_captured(device):
    alone = "kernel k(x: f64[n], w: f64[2], y: out f64[n]) { map(x, y, fn(v) => tanh(w[0] * v)) }"
    check(MAP + alone, lambda x, w: (w[0] * x).tanh(), 9, 2, device=device)
    among_others = """kernel k(x: f64[n], w: f64[2], y: out f64[n], z: out f64[n]) {
      let gain = exp(w[1])
      scratch between: f64[n]
      map(x, between, fn(v) => sin(gain * v) + x[0])
      map(between, y, fn(v) => v * between[1] * w[0])
      each i in n { z[i] = y[i] * x[i] }
    }"""

    def oracle(x, w):
        between = (w[1].exp() * x).sin() + x[0]
        y = between * between[1] * w[0]
        return y, y * x

    check(MAP + among_others, oracle, 9, 2, device=device)


@pytest.mark.parametrize("use", ["shift(x, w, y)", "shift(x, w, t); shift(t, w, y)"])
def test_a_declared_pass_may_ask_which_gradients_the_call_wants(device, use):
    function = differentiable(
        kiln.parse(f"""
        fn shift(x: f64[n], w: f64[n]?, y: out f64[n]) {{
          each i in n {{ if present(w) {{ y[i] = x[i] + w[i] }} else {{ y[i] = x[i] }} }}
        }}
        derivative shift(x: f64[n], w: f64[n]?, y: f64[n], grad_y: f64[n], grad_x: out f64[n],
                         grad_w: out f64[n]?) {{
          if present(grad_x) {{ each i in n {{ grad_x[i] = grad_y[i] }} }}
          if present(grad_w) {{ each i in n {{ grad_w[i] = grad_y[i] }} }}
        }}
        kernel k(x: f64[n], w: f64[n]?, y: out f64[n]) {{ scratch t: f64[n]; {use} }}""")
    )
    for needs in [(True,), (True, False), (False, True)]:
        inputs = [torch.ones(3, device=device).double().requires_grad_(x) for x in needs]
        function(*inputs).sum().backward()
        slope = 1 if needs[0] else use.count("shift")
        assert inputs[needs.index(True)].grad.tolist() == [slope] * 3


def test_it_reaches_elements_and_values_under_a_branch(device):
    text = """
    fn map(x: f64[*n], y: out f64[*n], f: fn) { each i in n { y[i] = f(x[i], i) } }
    derivative map(x: f64[*n], y: f64[*n], f: fn, grad_y: f64[*n], grad_x: out f64[*n]) {
      each i in n { grad_x[i] = grad_y[i] * derivative(f, x[i], i) }
      each i in n { backpropagate(f, grad_y[i], x[i], i) }
    }
    kernel k(x: f64[*n], z: f64[*n], w: f64[], y: out f64[*n], const c: bool = true) {
      if c {
        let gain = w[]
        map(x, y, fn(v, i) => v * x[i] * z[i] * gain)
      }
    }"""
    check(text, lambda x, z, w: x * x * z * w, 9, 9, (), device=device)


def test_only_the_gradients_that_are_needed_are_computed():
    function = differentiable(kiln.parse(GATHER))
    allocations = []
    for needs in (True, False):
        table, w = torch.ones(3, requires_grad=needs), torch.ones(2, requires_grad=True)
        y = function(table, torch.tensor([0, 2]), w)[0].sum()
        (gradient,) = torch.autograd.grad(y, w)
        assert gradient.tolist() == [1, 1]
        with torch.profiler.profile(profile_memory=True) as profile:
            function(table, torch.tensor([0, 2]), w)[0].sum().backward()
        events = profile.profiler.kineto_results.events()
        allocations.append(sum(x.name() == "[memory]" and x.nbytes() > 0 for x in events))
    assert allocations[0] == allocations[1] + 1


def test_it_traces_and_maps():
    function = differentiable(kiln.parse(elementwise("a * sin(b)")))
    a, b = torch.randn(2, 3, 4, dtype=torch.float64)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    (gradient,) = torch.autograd.grad(compiled(a, b.requires_grad_()).sum(), b)
    torch.testing.assert_close(gradient, a * b.cos())
    mapped = torch.vmap(torch.func.grad(lambda a, b: function(a, b).sum()))(a, b.detach())
    torch.testing.assert_close(mapped, b.sin())


def test_a_derived_kernel_is_recorded_with_its_imports_and_runs_from_a_bundle(tmp_path):
    (tmp_path / "part.kiln").write_text("fn cube(v: f32) => v * v * v")
    (tmp_path / "k.kiln").write_text(
        'import "part.kiln"\n'
        "kernel k(x: f32[*n], y: out f32[*n]) { each i in n { y[i] = cube(x[i]) } } // end"
    )
    script = """
        import kiln, kiln.torch, torch
        x = torch.tensor([2.0], requires_grad=True)
        kiln.torch.differentiable(kiln.load("k.kiln"))(x).backward()
        print(x.grad.item(), kiln.stats()["compiles"])
    """
    assert run_python(script, tmp_path, KILN_RECORD="calls.manifest") == "12.0 2"
    Program(tmp_path, binary_path()).text(
        "compile --manifest calls.manifest --target cpu -o calls.bundle"
    )
    options = {"KILN_BUNDLES": "calls.bundle", "KILN_CACHE_DIR": tmp_path / "other"}
    assert run_python(script, tmp_path, **options) == "12.0 0"
