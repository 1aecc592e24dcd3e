"""Grids over lists, sums for each member, and loops round stages."""

import pytest
import torch
from helpers import refused, run_python
from torch.testing import assert_close

import kiln
import kiln.torch

PRODUCTS = """
kernel products<T: bf16 | f16>(a: each T[m, k], b: each T[k, n], c: each out f32[m, n],
                               bias: f32[1], const is_persistent: bool = true,
                               const is_balanced: bool = true) {
  let shift = bias[0]
  grid i in ceil_div(m, 128), j in ceil_div(n, 128)
  schedule persistent = is_persistent, balanced = is_balanced {
    let rows, columns = i * 128 + row_index(128), j * 128 + column_index(128)
    var sum = f32(0)
    for step in 0..ceil_div(i32(k), 64) {
      sum += dot(a[rows, step * 64 + column_index(64)], b[step * 64 + row_index(64), columns])
    }
    c[rows, columns] = sum + shift
  }
}"""
NORMALIZE = """
kernel normalize<T: float>(x: inout T[*n], norms: each out f32[2], flags: each out bool[2]) {
  each i in n BLOCKS {
    let square = f32(x[i]) * f32(x[i])
    reduce each own = sum(square)
    reduce every = sum(square)
    reduce each is_positive = all(x[i] > 0)
    reduce each has_large = any(x[i] > 3)
  }
  norms[0], norms[1], flags[0], flags[1] = own, every, is_positive, has_large
  each i in n { x[i] = T(f32(x[i]) / sqrt(own)) }
}"""
FACTORED = """
import sums
kernel factored(g: f32[*n], rows: each i64, columns: each i64, y: out f32[*n]) {
  let batch = n / max(rows * columns, 1)
  let square = fn(item, row, column) {
    let x = g[(item * rows + row) * columns + column]
    return x * x
  }
  let of = row_and_column_sums(batch, rows, columns, square)
  let whole = item_sums(batch, rows, of.row)
  each i in n {
    let item, row, column = i / (rows * columns), i / columns % rows, i % columns
    y[i] = of.row(item, row) * of.column(item, column) / whole(item)
  }
}"""
SMOOTH = """
kernel smooth(x: each inout f32[n], by: f32, const times: i32) {
  scratch y: f32[n]
  let pass = fn(from, to) {
    grid j in ceil_div(n, 128) {
      let c = j * 128 + column_index(128)
      to[c] = from[c] + by * from[c + 1]
    }
  }
  var count = f32(0)
  for time in 0..times {
    if time % 2 == 0 { pass(x, y) } else { pass(y, x) }
    count += by
  }
  each i in n {
    if times % 2 == 0 { x[i] += count } else { x[i] = y[i] + count }
  }
}"""
# The scratch of a member takes 4 MiB, and that of a wave at most 8 MiB for each processor.
ROOMY = """
kernel roomy(x: each inout f32[n], calls: inout i32[]) {
  scratch kept: f32[n]
  scratch wide: f32[1 << 20]
  let earlier = calls[]
  each i in n { kept[i] = x[i] reduce total = sum(x[i]) }
  each i in n { wide[i * 1000] = kept[i] + total }
  each i in n { x[i] = wide[(n - 1 - i) * 1000] + f32(earlier) }
  calls[] = earlier + 1
}"""


def check_products(sizes, device, **options):
    a, b = (
        [torch.randn(size[i : i + 2], device=device).to(size[3]) for size in sizes] for i in (0, 1)
    )
    c = [torch.full((m, n), torch.nan, device=device) for m, _, n, _ in sizes]
    kernel, before = kiln.parse(PRODUCTS), kiln.stats()["launches"]
    kernel(a, b, c, torch.tensor([3.0], device=device), **options)
    for x, y, z in zip(a, b, c, strict=True):
        assert_close(z.double(), x.double() @ y.double() + 3, rtol=1e-4, atol=1e-3)
    return kiln.stats()["launches"] - before


def check_mixed_products(device):
    bf16, f16 = torch.bfloat16, torch.float16
    sizes = [(130, 72, 8, bf16), (3, 5, 7, f16), (0, 5, 7, f16), (1, 8, 136, bf16), (2, 0, 3, f16)]
    check_products(sizes, device)


def check_member_sums(device, blocks="", sizes=(5000, 0, 1, 2048 * 1025)):
    kernel = kiln.parse(NORMALIZE.replace("BLOCKS", blocks))

    def run(tensors):
        norms = [torch.empty(2, device=device) for _ in tensors]
        flags = [torch.empty(2, dtype=torch.bool, device=device) for _ in tensors]
        tensors = [x.clone() for x in tensors]
        kernel(tensors, norms, flags)
        return tensors, norms, flags

    given = [torch.randn(size, device=device) for size in sizes]
    every = sum(x.double().square().sum() for x in given)
    for x, result, norms, flags in zip(given, *run(given), strict=True):
        assert_close(result, (x / x.double().norm()).float())
        assert_close(norms[1], every.float())
        assert norms[0] == run([x])[1][0][1]
        assert flags.tolist() == [bool((x > 0).all()), bool((x > 3).any())]


def check_factored(device, shapes):
    dense = [torch.randn(shape, device=device) for shape in shapes]
    given = [*dense, dense[0].mT]
    results = [torch.empty_like(g) for g in given]
    kiln.parse(FACTORED)(given, *([g.shape[axis] for g in given] for axis in (-2, -1)), results)
    for g, y in zip(given, results, strict=True):
        s = g.double().square()
        rows, columns = s.sum(-1, keepdim=True), s.sum(-2, keepdim=True)
        assert_close(y, (rows * columns / rows.sum(-2, keepdim=True)).float(), rtol=1e-5, atol=0)


def check_loop(device, times):
    given = [torch.randn(size, device=device) for size in (300, 4, 128)]
    results = [x.clone() for x in given]
    kiln.parse(SMOOTH)(results, 0.5, times)
    for x, result in zip(given, results, strict=True):
        expected = x
        for _ in range(times):
            expected = expected + 0.5 * torch.nn.functional.pad(expected[1:], (0, 1))
        assert_close(result, expected + 0.5 * times)


def test_members_may_differ_in_shape_dtype_and_layout(device):
    check_mixed_products(device)


def test_members_of_one_key_share_a_launch(device):
    sizes = [(40 * i, 24 * i, 264 - 8 * i, torch.bfloat16) for i in range(1, 9)]
    # One more launch reads the bias.
    assert check_products(sizes, device) == 2


@pytest.mark.parametrize("options", [{}, {"is_balanced": False}, {"is_persistent": False}], ids=str)
def test_a_list_may_outgrow_a_launch_and_the_processors(gpu, options):
    sizes = [(8 + 72 * (i % 9), 64 + 40 * (i % 5), 520, torch.bfloat16) for i in range(200)]
    assert check_products(sizes, gpu, **options) < 8


def test_long_rows_of_a_list_are_spread_over_clusters(device):
    kernel = kiln.parse("""kernel center(x: each inout f32[m, n]) {
      grid row in m {
        let values = x[row, column_index(65536)]
        x[row, column_index(65536)] = values - row_sum(values) / f32(n)
      }
    }""")
    given = [torch.randn(shape, device=device) for shape in [(3, 65536), (1, 8), (2, 40000)]]
    results = [x.clone() for x in given]
    kernel(results)
    assert_close(results, [x - x.mean(1, keepdim=True) for x in given])


@pytest.mark.parametrize("blocks", ["", "by 64"])
def test_a_members_sum_has_the_bits_of_a_call_on_it_alone(device, blocks):
    check_member_sums(device, blocks)


def test_rows_and_columns_of_tensors_of_any_shape_have_their_own_sums(device):
    check_factored(device, [(70, 300), (2, 3, 5, 4), (1, 1), (1100, 3), (0, 4)])


def test_column_and_matrix_sums_may_be_f64(device):
    kernel = kiln.parse("""import sums
    kernel totals(x: each f64[b, m, n], y: each out f64[b], z: each out f64[b, m]) {
      let term = fn(item, row, column) => x[item, row, column] + 1
      let whole, rows = matrix_sums(b, m, n, term, f64(0)), row_sums(b, m, n, term, f64(0))
      each i in b { y[i] = whole(i) }
      each i in b * m { z[i / m, i % m] = rows(i / m, i % m) }
    }""")
    x = [torch.randn(s, dtype=torch.float64, device=device) for s in [(2, 65, 257), (1, 3, 1101)]]
    y, z = ([t.new_empty(t.shape[:rank]) for t in x] for rank in (1, 2))
    kernel(x, y, z)
    assert_close(y + z, [(t + 1).sum(axes) for axes in ((1, 2), 2) for t in x], rtol=1e-12, atol=0)


def test_a_grid_writes_a_tensor_of_any_shape_by_position(device):
    kernel = kiln.parse("""kernel reverse(x: f32[*n], y: out f32[*n]) {
      grid j in ceil_div(n, 64) {
        let at = i64(j * 64 + column_index(64))
        y[at] = x[n - 1 - at] + x[0]
      }
    }""")
    x = [torch.randn(5, 30, device=device), torch.randn(9, 4, 7, device=device).permute(2, 0, 1)]
    y = [torch.empty_like(t) for t in x]
    kernel(x, y)
    assert_close([t.flatten() for t in y], [t.flatten().flip(0) + t.flatten()[0] for t in x])


@pytest.mark.parametrize("times", [0, 5])
def test_a_loop_runs_its_stages_in_turn(device, times):
    check_loop(device, times)


def test_a_loop_round_stages_is_bounded():
    with pytest.raises(kiln.CompileError, match="may have at most 256 iterations"):
        kiln.parse(SMOOTH)([torch.ones(4)], 0.5, 10**9)


def test_a_derivative_takes_a_members_sum_as_the_whole():
    share = kiln.torch.differentiable(
        kiln.parse("""kernel share(x: f32[*n], y: out f32[*n]) {
          each i in n { reduce each total = sum(x[i]) }
          each i in n { y[i] = x[i] / total }
        }""")
    )
    x, seed = torch.rand(9, requires_grad=True), torch.randn(9)
    assert_close(*(torch.autograd.grad(y, x, seed) for y in (share(x), x / x.sum())))


def test_members_take_turns_at_scratch_that_no_total_outlives(device):
    given = [torch.randint(9, (1 + i % 7,), device=device).float() for i in range(1000)]
    results, calls = [x.clone() for x in given], torch.tensor(5, dtype=torch.int32, device=device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    kernel, before = kiln.parse(ROOMY), kiln.stats()["launches"]
    kernel(results, calls)
    assert kiln.stats()["launches"] - before > 7
    total = sum(x.sum() for x in given)
    assert_close(results, [x.flip(0) + total + 5 for x in given], rtol=0, atol=0)
    assert calls == 6
    if device == "cuda":
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1.5 * 2**30


def test_a_bad_member_is_named_and_nothing_is_written():
    a, c = [torch.ones(8, 8).bfloat16()] * 2, [torch.zeros(8, 8), torch.zeros(8, 9)]
    with refused("c[1]"):
        kiln.parse(PRODUCTS)(a, a, c, torch.ones(1))
    assert not c[0].any()


def test_a_members_layout_cannot_choose_stages():
    with pytest.raises(kiln.CompileError, match="a stage can stand only"):
        kiln.parse("kernel k(x: each f32[m, n]) { if has_aligned_rows(x) { grid i in m { } } }")


def test_the_interpreter_agrees(tmp_path):
    script = """
        from lists_test import *
        check_mixed_products("cpu")
        check_member_sums("cpu", sizes=(5000, 0, 1))
        check_factored("cpu", [(9, 20), (2, 3, 4)])
        check_loop("cpu", 3)
        x = [torch.ones(3), torch.ones(2)]
        kiln.parse('''kernel twice(x: each inout f32[n]) {
          var by = f32(1)
          for time in 0..3 { each i in n { x[i] += by } by *= 2 }
        }''')(x)
        print(torch.cat(x).tolist())
    """
    assert run_python(script, tmp_path, KILN_INTERPRET=1) == str([8.0] * 5)
