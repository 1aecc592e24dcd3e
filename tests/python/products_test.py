"""The library's matrix products against f64, in every layout, tiling and kind of scale."""

import itertools

import pytest
import torch

import kiln
import kiln.torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def factor(device, shape, dtype=torch.bfloat16, layout="N"):
    if layout == "T":
        return factor(device, (*shape[:-2], shape[-1], shape[-2]), dtype).mT
    return torch.randn(shape, device=device).to(dtype)


def result_for(a, b, dtype=None):
    shape = (*a.shape[:-1], b.shape[-1])
    return torch.full(shape, torch.nan, device=a.device, dtype=dtype or a.dtype)


def assert_near(c, exact, sum_error=2e-6):
    """Half a step of the result's type, and the sum's error at the size of a usual element."""
    usual = exact.square().mean().sqrt()
    bound = exact.abs() * torch.finfo(c.dtype).eps / 2 + usual * max(
        sum_error, 2e-5 * (c.itemsize < 4)
    )
    assert ((c.double() - exact).abs() <= bound).all()


def assert_multiplies(a, b, **options):
    c = result_for(a, b)
    kiln.kernel("matmul")(a, b, c, **options)
    assert_near(c, a.double() @ b.double())
    return c


@pytest.mark.parametrize("layouts", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("sizes", [(264, 520, 136), (131, 77, 201)], ids=["aligned", "odd"])
def test_either_factor_may_be_transposed(device, layouts, sizes):
    m, n, k = sizes
    a, b = factor(device, (m, k), layout=layouts[0]), factor(device, (k, n), layout=layouts[1])
    assert_multiplies(a, b)


@pytest.mark.parametrize("tiling", range(6))
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_each_tiling_takes_any_shape(device, tiling, dtype):
    for m, n, k in [(1, 8, 8), (2200, 392, 72), (136, 264, 4200)]:
        a, b = factor(device, (m, k), dtype), factor(device, (k, n), dtype, "T")
        assert_multiplies(a, b, tiling=tiling)


def test_a_split_depth_repeats_to_the_bit_and_is_finished_once(device):
    a, b, bias = (factor(device, shape) for shape in [(40, 9000), (9000, 72), (72,)])
    first, second = result_for(a, b), result_for(a, b)
    for c in (first, second):
        kiln.kernel("matmul")(a, b, c, bias, activation=1)
    assert torch.equal(first, second)
    assert_near(first, (a.double() @ b.double() + bias.double()).relu())


@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((3,), (3,)), ((3,), ()), ((2, 3), (2, 3)), ((2, 3), (2, 1)), ((2, 3), (3,))],
)
def test_batch_axes_repeat_as_in_torch(device, a_batch, b_batch):
    for k in (72, 2051):
        assert_multiplies(
            factor(device, (*a_batch, 70, k)), factor(device, (*b_batch, k, 40), layout="T")
        )


def test_a_transposed_or_sliced_result_is_written_in_place(device):
    a, b = factor(device, (136, 64)), factor(device, (64, 200))
    turned, wide = (
        factor(device, (136, 200), layout="T"),
        torch.zeros_like(factor(device, (136, 203))),
    )
    for c in (turned, wide[:, 1:201]):
        kiln.kernel("matmul")(a, b, c)
        assert_near(c, a.double() @ b.double())
    assert not wide[:, [0, 201, 202]].any()


def test_an_empty_depth_gives_the_bias(device):
    a, b, bias = (factor(device, shape) for shape in [(5, 0), (0, 8), (8,)])
    c = result_for(a, b)
    kiln.kernel("matmul")(a, b, c, bias)
    assert torch.equal(c, bias.expand(5, 8))


def test_batches_that_differ_are_refused():
    a, b = factor("cpu", (3, 4, 8)), factor("cpu", (2, 8, 4))
    with pytest.raises(ValueError, match="'b' has a batch of 1 x 2, but 'a' one of 1 x 3"):
        kiln.kernel("matmul")(a, b, result_for(a, b))


def spread(scales, shape):
    scales = torch.atleast_2d(scales)
    for axis, size in enumerate(shape):
        if scales.shape[axis] not in (1, size):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, size)
    return scales.double()


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "layouts"),
    [
        ((), (1,), "NT"),
        ((300, 1), (264,), "NT"),
        ((3, 1), (1, 3), "NT"),
        ((300, 1), (1, 264), "TN"),
        ((300, 17), (17, 3), "NT"),
        ((3, 17), (1, 1), "NT"),
        ((300, 17), (17, 264), "NT"),
    ],
)
def test_fp8_is_scaled_by_tensor_row_or_block(device, a_shape, b_shape, layouts):
    m, n, k = 300, 264, 2064
    a, b = factor(device, (m, k), E4M3, layouts[0]), factor(device, (k, n), E5M2, layouts[1])
    a_scale, b_scale = (torch.rand(shape, device=device) + 0.5 for shape in (a_shape, b_shape))
    bias = factor(device, (n,), torch.float32)
    exact = (a.double() * spread(a_scale, a.shape)) @ (b.double() * spread(b_scale, b.shape)) + bias
    for options in ({}, {"tiling": 0}, {"tiling": 4}):
        c = result_for(a, b, torch.float32)
        kiln.kernel("scaled_matmul")(a, b, c, a_scale, b_scale, bias, **options)
        # Hopper's tensor cores keep about 14 bits of each 128 terms.
        assert_near(c, exact, 3e-3 if device == "cuda" else 2e-6)


def test_scales_of_another_shape_are_refused():
    a, b = factor("cpu", (300, 256), E4M3), factor("cpu", (256, 8), E4M3)
    c, multiply = result_for(a, b, torch.float32), kiln.kernel("scaled_matmul")
    with pytest.raises(ValueError, match="could be for rows or for blocks of the depth"):
        kiln.kernel("scaled_matmul")(a[:2], b, c[:2], torch.ones(2), torch.ones(()))
    with pytest.raises(ValueError, match="'a_scale' must have 1, 3 or 300 rows and 1 or 2 columns"):
        multiply(a, b, c, torch.ones(4, 1), torch.ones(1, 1))
    with pytest.raises(ValueError, match="'by_column' does not fit the scales"):
        multiply(a, b, c, torch.ones(300, 2), torch.ones(1, 1), by_step=False)


@pytest.mark.parametrize("layout", "NT")
@pytest.mark.parametrize(
    "offsets", [[0, 130, 130, 131, 500], [0, 0, 256, 300, 411], [0] * 5], ids=str
)
def test_each_group_has_its_own_weights_and_other_rows_get_zero(device, layout, offsets):
    a, b = factor(device, (500, 136)), factor(device, (4, 136, 200), layout=layout)
    c = result_for(a, b)
    exact = torch.zeros_like(c, dtype=torch.float64)
    for weights, (start, end) in zip(b, itertools.pairwise(offsets), strict=True):
        exact[start:end] = a[start:end].double() @ weights.double()
    kiln.kernel("grouped_matmul")(a, b, c, torch.tensor(offsets, device=device).int())
    assert_near(c, exact)


def test_offsets_that_fall_are_refused():
    a, b = factor("cpu", (8, 8)), factor("cpu", (2, 8, 8))
    with pytest.raises(
        ValueError, match="'offsets' must rise from 0 to at most the 8 rows, but has 3"
    ):
        kiln.kernel("grouped_matmul")(a, b, result_for(a, b), torch.tensor([0, 5, 3]).int())


@pytest.mark.parametrize("sizes", [(1, 64, 256), (16, 200, 4096), (150, 72, 1400)], ids=str)
def test_4_bit_weights_are_unpacked_and_scaled(device, sizes):
    m, n, k = sizes
    levels = torch.randint(-8, 8, (n, k), device=device)
    halves = torch.nn.functional.pad(levels + 8, (0, -k % 256)).to(torch.uint8).view(n, -1, 2, 128)
    packed = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
    a, scales, bias = (factor(device, shape) for shape in [(m, k), (-(-k // 128), n), (n,)])
    c = result_for(a, levels.T)
    kiln.kernel("int4_matmul")(a, packed, scales, c, bias)
    assert_near(c, a.double() @ (levels.T * spread(scales, (k, n))) + bias.double())


@pytest.mark.parametrize("activation", [0, 2])
@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((), ()), ((3,), ()), ((2, 3), (2, 1)), ((2, 3), (3,))]
)
def test_matmul_trains(device, a_batch, b_batch, activation):
    shapes = [(*a_batch, 70, 72), (*b_batch, 72, 45), (45,)]
    inputs = [(factor(device, shape, torch.float32) / 3).requires_grad_() for shape in shapes]
    c = kiln.torch.differentiable(kiln.kernel("matmul"))(*inputs, activation=activation)
    a, b, bias = wide = [x.detach().double().requires_grad_() for x in inputs]
    exact = a @ b + bias
    if activation:
        exact = torch.nn.functional.gelu(exact, approximate="tanh")
    seed = torch.randn_like(c)
    expected = torch.autograd.grad(exact, wide, seed.double())
    for gradient, truth in zip(torch.autograd.grad(c, inputs, seed), expected, strict=True):
        assert_near(gradient, truth, 1e-5)


@pytest.mark.parametrize(
    ("has_bias", "trained"), [(False, (0, 1)), (False, (0,)), (True, (1,)), (True, (2,))], ids=str
)
def test_a_linear_layer_trains_with_no_bias_or_with_frozen_parts(device, has_bias, trained):
    shapes = [(5, 300, 40), (24, 40), (24,)][: 2 + has_bias]
    inputs = [factor(device, shape).requires_grad_(i in trained) for i, shape in enumerate(shapes)]
    x, weight, *bias = inputs
    c = kiln.torch.differentiable(kiln.kernel("matmul"))(x, weight.T, *bias)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    seed = torch.randn_like(c)
    c.backward(seed)
    torch.nn.functional.linear(*wide).backward(seed.double())
    for i in trained:
        assert_near(inputs[i].grad, wide[i].grad)


@pytest.mark.parametrize("activation", [1, 2, 3])
def test_activations_have_the_slopes_of_torchs_at_zero_and_far_from_it(device, activation):
    sizes = [1e4, 200, 89, 88, 60, 45, 12, 10.1, 10, 9, 7.5, 1]
    a = torch.tensor([0, *sizes, *(-x for x in sizes)], device=device)[:, None].requires_grad_()
    wide, one = a.detach().double().requires_grad_(), torch.ones(1, 1, device=device)
    kiln.torch.differentiable(kiln.kernel("matmul"))(a, one, activation=activation).sum().backward()
    gelu = torch.nn.GELU("tanh")
    [torch.relu, gelu, torch.nn.SiLU()][activation - 1](wide).sum().backward()
    torch.testing.assert_close(a.grad.double(), wide.grad, rtol=0, atol=1e-5)


def test_an_output_gets_an_axis_of_size_1_where_its_input_lacks_an_optional_one(device):
    copy = kiln.parse("""kernel copy(x: f32[b?, n], y: out f32[n, b]) {
      each i in n { for j in 0..b { y[i, j] = x[j, i] } }
    }""")
    x = torch.randn(5, device=device)
    assert torch.equal(kiln.torch.differentiable(copy)(x), x[:, None])
