"""The 8-bit floats, against torch and ml_dtypes."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import kiln
import kiln.torch

ml_dtypes = pytest.importorskip("ml_dtypes")

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NAMES = {E4M3: "f8e4m3", E5M2: "f8e5m2"}
WIDE = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
CASTS = {
    "each": """kernel cast<S: any, T: any>(x: S[m, n], y: out T[m, n]) {
      each i in m * n { y[i / n, i % n] = T(x[i / n, i % n]) }
    }""",
    "streams": """kernel cast<S: any, T: any>(x: S[*n], y: out T[*n]) {
      each i in n { y[i] = T(x[i]) }
    }""",
    "grid": """kernel cast<S: any, T: any>(x: S[m, n], y: out T[m, n]) {
      grid i in ceil_div(m, 16), j in ceil_div(n, 128) {
        let r, c = i * 16 + row_index(16), j * 128 + column_index(128)
        y[r, c] = T(x[r, c])
      }
    }""",
}
parse = functools.cache(kiln.parse)
each_quarter = pytest.mark.parametrize("quarter", NAMES, ids=NAMES.get)
each_form = pytest.mark.parametrize("form", CASTS)


def cast(x, dtype, device, form="streams"):
    """On enough copies of x for whole vectors and tiles, and for a ragged end."""
    rows = 37 + len(x) // 144
    copies = x.view(torch.uint8).view(len(x), -1)[torch.arange(rows * 144) % len(x)]
    y = torch.empty(rows, 144, dtype=dtype, device=device)
    parse(CASTS[form])(copies.view(x.dtype).view(rows, 144).to(device), y)
    y = y.cpu().flatten()
    assert_same(y[len(x) :], y[: -len(x)])
    return y[: len(x)]


def assert_same(got, wanted):
    """Equal bits, but for those of a NaN."""
    assert got.dtype == wanted.dtype
    got, wanted = got.cpu().double().numpy(), wanted.cpu().double().numpy()
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(*(np.signbit(x) & ~np.isnan(x) for x in (got, wanted)))


def every_value(quarter):
    return torch.arange(256, dtype=torch.uint8).view(quarter)


def rounded_to_odd(x):
    """An f32 that rounds to fewer bits as the f64 does, whether or not a peer goes through f32."""
    near = x.float()
    moves = (near.double() != x) & near.isfinite() & (near.view(torch.int32) % 2 == 0)
    toward = torch.where(x > near, torch.inf, -torch.inf).float()
    return torch.where(moves, near.nextafter(toward), near)


def by_ml_dtypes(x, quarter):
    with np.errstate(invalid="ignore"):
        array = (
            rounded_to_odd(x.double())
            .numpy()
            .astype(getattr(ml_dtypes, str(quarter).removeprefix("torch.")))
        )
    return torch.from_numpy(array.view(np.uint8)).view(quarter)


def saturated(x, quarter):
    largest, x = torch.finfo(quarter).max, x.double()
    keeps = x.isinf() & (quarter == E5M2)
    return by_ml_dtypes(torch.where(keeps, x, x.clamp(-largest, largest)), quarter)


def boundaries(quarter, dtype):
    """Each finite value, each tie between two, and the neighbours of those in `dtype`."""
    values = every_value(quarter).double()
    values = values[values.isfinite()].sort().values
    points = torch.cat([values, (values[1:] + values[:-1]) / 2]).to(dtype)
    ends = (torch.full_like(points, sign * torch.inf) for sign in (-1, 1))
    return torch.cat([points, *(points.nextafter(end) for end in ends)])


@each_form
@each_quarter
@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_all_256_values_widen_exactly(device, form, quarter, dtype):
    x = every_value(quarter)
    got = cast(x, dtype, device, form)
    assert_same(got, x.to(dtype))
    theirs = x.view(torch.uint8).numpy().view(getattr(ml_dtypes, str(quarter)[len("torch.") :]))
    assert_same(got.double(), torch.from_numpy(theirs.astype(np.float64)))


@each_form
@each_quarter
@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_every_value_and_rounding_boundary_narrows_as_in_the_peers(device, form, quarter, dtype):
    x = torch.cat([boundaries(quarter, dtype), every_value(quarter).to(dtype)])
    got = cast(x, quarter, device, form)
    assert_same(got, by_ml_dtypes(x, quarter))
    if dtype != torch.float64:  # torch rounds that twice.
        assert_same(got, x.to(quarter))


@each_quarter
@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_any_float_rounds_once_and_saturates(device, quarter, dtype):
    # All the values of a 16-bit float, or the upper bits of a wider one.
    words = torch.randint(-(2**15), 2**15, (2**16, dtype.itemsize // 2), dtype=torch.int16)
    words[:, -1] = torch.arange(-(2**15), 2**15)
    x = torch.cat([words.view(dtype).flatten(), torch.tensor([torch.inf, -torch.inf], dtype=dtype)])
    assert_same(cast(x, quarter, device), saturated(x, quarter))


def test_only_e5m2_keeps_an_infinity(device):
    x = torch.tensor([465, -1e5, 3e38, torch.inf, -torch.inf, torch.nan])
    assert_same(cast(x, E4M3, device).float(), torch.tensor([448, -448, 448, 448, -448, torch.nan]))
    assert_same(cast(x, E5M2, device).float(), torch.tensor([448, -57344, 57344, *x[3:]]))


@each_quarter
def test_integers_bools_and_the_other_8_bit_float_convert(device, quarter):
    whole = torch.cat([torch.arange(-66000, 66000), torch.tensor([-(2**63), 2**63 - 1])])
    assert_same(cast(whole, quarter, device), saturated(whole, quarter))
    x, other = every_value(quarter), E5M2 if quarter == E4M3 else E4M3
    assert_same(cast(x, other, device), saturated(x, other))
    truncated = x.float().nan_to_num(0).clamp(-128, 127).to(torch.int8)
    assert_same(cast(x, torch.int8, device), truncated)
    assert_same(cast(x, torch.bool, device), x.float() != 0)


@each_quarter
def test_bitcast_keeps_every_bit(device, quarter):
    kernel = parse("""kernel k<Q: f8e4m3 | f8e5m2>(x: Q[*n], bits: out u8[*n], y: out Q[*n]) {
      each i in n { bits[i], y[i] = bitcast(u8, x[i]), bitcast(Q, u8(255 - i)) }
    }""")
    x = every_value(quarter).to(device)
    bits, y = torch.empty_like(x, dtype=torch.uint8), torch.empty_like(x)
    kernel(x, bits, y)
    assert bits.tolist() == y.view(torch.uint8).tolist()[::-1] == list(range(256))


@each_quarter
def test_arithmetic_rounds_after_each_operation(device, quarter):
    kernel = parse("""kernel k<Q: number>(a: Q[*n], b: Q[*n], y: out Q[*n], less: out bool[*n]) {
      each i in n { y[i], less[i] = a[i] * b[i] + 3, a[i] < b[i] }
    }""")
    a, b = torch.cartesian_prod(*[torch.arange(256, dtype=torch.uint8)] * 2).T.contiguous()
    a, b = a.view(quarter), b.view(quarter)
    y = torch.empty_like(a, device=device)
    less = torch.empty_like(y, dtype=torch.bool)
    kernel(a.to(device), b.to(device), y, less)
    product = saturated(a.double() * b.double(), quarter)
    assert_same(y, saturated(product.double() + 3, quarter))
    assert_same(less, a.float() < b.float())


@each_quarter
def test_atomic_updates_start_from_the_ends_of_the_range(device, quarter):
    kernel = parse("""kernel k<Q: number>(x: Q[n], low: out Q[3], high: out Q[3], sum: out Q[3]) {
      each i in n {
        atomic_min(low[i % 2], x[i]); atomic_max(high[i % 2], x[i]); atomic_add(sum[i % 2], x[i])
      }
    }""")
    results = [torch.empty(3, dtype=quarter, device=device) for _ in range(3)]
    kernel(torch.tensor([1, -2, 3, 1, 2, -3.0]).to(quarter).to(device), *results)
    end = 448 if quarter == E4M3 else torch.inf
    assert [x.float().tolist() for x in results] == [[1, -3, end], [3, 1, -end], [6, -4, 0]]


@each_quarter
def test_a_product_takes_widened_factors_and_is_stored_in_8_bits(device, quarter):
    kernel = parse("""kernel k<Q: f8e4m3 | f8e5m2>(
        a: Q[64, 64], b: Q[64, 64], c: out Q[64, 64], turned: out Q[64, 64], scale: f32) {
      grid i in 1 {
        let r, k = row_index(64), column_index(64)
        let q = Q(dot(f16(a[r, k]), f16(b[r, k])) / scale)
        c[r, k], turned[r, k] = q, transpose(q)
      }
    }""")
    a, b = (torch.randint(-4, 5, (64, 64)).float().to(quarter) for _ in range(2))
    c, turned = (torch.empty_like(a, device=device) for _ in range(2))
    kernel(a.to(device), b.to(device), c, turned, 3)
    assert_same(c, saturated(a.float() @ b.float() / 3, quarter))
    assert_same(turned, c.T)


@each_quarter
def test_a_product_with_ragged_edges_is_rounded_as_it_is_stored(device, quarter):
    kernel = parse("""kernel k<Q: f8e4m3 | f8e5m2>(a: f16[m, 64], b: f16[64, n], c: out Q[m, n]) {
      grid i in ceil_div(m, 128), j in ceil_div(n, 128) {
        let r, k = i * 128 + row_index(128), j * 128 + column_index(128)
        c[r, k] = Q(dot(a[r, column_index(64)], b[row_index(64), k]))
      }
    }""")
    a, b = torch.randint(-4, 5, (200, 64)).half(), torch.randint(-4, 5, (64, 208)).half()
    c = torch.empty(200, 208, dtype=quarter, device=device)
    kernel(a.to(device), b.to(device), c)
    assert_same(c, saturated(a.float() @ b.float(), quarter))


@each_quarter
def test_the_manuals_quantizer_matches_torch(device, quarter):
    page = (Path(__file__).parents[2] / "docs/numerics.md").read_text()
    kernel = parse(re.search(r"```kiln\n(.*?)```", page, re.DOTALL)[1])
    x = torch.randn(9, 1001).bfloat16()
    q = torch.empty(9, 1001, dtype=quarter, device=device)
    kernel(x.to(device), q, 3 / 512)
    assert_same(q, saturated(x.double() / (3 / 512), quarter))


def test_a_gradient_passes_through_the_casts(device):
    function = kiln.torch.differentiable(
        parse("""kernel k(x: f32[*n], w: f8e5m2[*n], y: out f32[*n]) {
          each i in n { y[i] = f32(f8e4m3(x[i])) * f32(w[i]) }
        }""")
    )
    x = torch.randn(100, device=device, requires_grad=True)
    w = torch.randn(100, device=device).to(E5M2).requires_grad_()
    y = function(x, w)
    rounded = x.detach().to(E4M3).float()
    assert_same(y.detach(), rounded * w.detach().float())
    y.backward(torch.full_like(y, 1.001))
    assert_same(x.grad, w.detach().float() * 1.001)
    assert_same(w.grad, (rounded * 1.001).to(E5M2))


def test_jax_passes_them_in_and_out():
    jax = pytest.importorskip("jax")
    from kiln.jax import call

    kernel = parse("""kernel k(x: f8e4m3[*n], by: f8e5m2, y: out f8e5m2[*n]) {
      each i in n { y[i] = f8e5m2(f32(x[i]) * f32(by)) }
    }""")
    x = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    wanted = (x.astype(np.float32) * 3).astype(ml_dtypes.float8_e5m2)
    for y in (
        call(kernel, jax.numpy.asarray(x), 3),
        jax.jit(functools.partial(call, kernel))(x, 3.0),
    ):
        np.testing.assert_array_equal(np.asarray(y), wanted, strict=True)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("f8e4m3(500)", "500 is out of the range of f8e4m3"),
        ("-inf", "-inf is out of the range of f8e4m3"),
        ("sqrt(x[i])", "'sqrt' takes f16, bf16, f32 or f64, but got f8e4m3"),
        ("x[i] * f32(2)", "'*' needs one type, but got f8e4m3 and f32"),
    ],
)
def test_mistakes_in_a_kernel_are_named(value, message):
    with pytest.raises(kiln.CompileError, match=re.escape(message)):
        kiln.parse(f"kernel k(x: inout f8e4m3[n]) {{ each i in n {{ x[i] = {value} }} }}")


def test_mistakes_in_a_call_are_named():
    kernel = parse("""kernel k<T: float>(x: out T[n], value: f8e4m3) {
      each i in n { x[i] = T(value) }
    }""")
    x = torch.zeros(2)
    for arguments, message in [
        ((x, 449), "'value' is 449, which is out of the range of f8e4m3"),
        ((x.to(E5M2), 1), "must have dtype f16, bf16, f32 or f64, but got f8e5m2[2]"),
        ((x.to(torch.float8_e4m3fnuz), 1), "its 8-bit floats are float8_e4m3fn and float8_e5m2"),
    ]:
        with pytest.raises(kiln.ArgumentError, match=re.escape(message)):
            kernel(*arguments)
    kernel(x, 0.3)
    assert x.tolist() == [0.3125] * 2
