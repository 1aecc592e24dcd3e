"""Scores whose maxima, log-sum-exps or squares f32 can hold only roughly, or not at all."""

import pytest
import torch
from plain_attention import plain_attention, plain_scores, with_gradients

import kiln
from kiln.compat.sparse_attention import Softmax
from kiln.torch import BlockLayout, attention

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def every_size(dtype):
    """Values from 1 to the largest finite one, a few to each power of two."""
    largest = torch.finfo(dtype).max
    sizes = torch.logspace(0, 128, 400, base=2, dtype=torch.float64)
    return torch.cat([sizes[sizes < largest], sizes.new_tensor([1000, 30000, largest])]).to(dtype)


def assert_near(actual, truth, dtype):
    """Within a few roundings of the largest value."""
    allowed = max(3 * torch.finfo(dtype).eps, 1e-5) * truth.abs().max().item()
    torch.testing.assert_close(actual.double(), truth, rtol=0, atol=allowed)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries", "keys", "dim"), [(1, 1, 1), (16, 16, 64), (1, 1024, 64)])
def test_equal_scores_of_any_size_share_the_weight(device, dtype, queries, keys, dim):
    x = every_size(dtype).to(device)[:: 1 if keys == 1 else 7].view(1, -1, 1, 1)
    q = torch.cat([x, -x]).expand(-1, -1, queries, dim).contiguous()
    k = torch.cat([x, x]).expand(-1, -1, keys, dim).contiguous()
    o, _, _, dv = with_gradients(attention, q, k, torch.ones_like(k), d_o=torch.ones_like(q))
    rounding = 1e-6 if dtype == torch.float32 and keys > 1 else 0
    torch.testing.assert_close(o, torch.ones_like(o), rtol=rounding, atol=0)
    torch.testing.assert_close(dv, torch.full_like(dv, queries / keys), rtol=2 * rounding, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [2, 150])
def test_a_huge_offset_of_all_scores_changes_nothing(device, dtype, queries):
    # The products are whole numbers below 2^24, so f32 has every score exactly.
    q, k, v = (torch.randint(-1, 2, (1, 4, n, 64)).float() for n in (queries, 700, 700))
    q[..., 0], k[..., 0] = torch.tensor([2048.0, -2048, 64, 0]).view(4, 1), 4096
    q, k, v = (x.to(device, dtype) for x in (q, k, v))
    o, _, dk, dv = with_gradients(lambda *x: attention(*x, causal="bottom_right"), q, k, v)
    exact = (x.double() for x in (q, k, v))
    truth = with_gradients(lambda *x: plain_attention(*x, causal="bottom_right"), *exact)
    expected = (truth[0], truth[2][..., 1:], truth[3])
    for actual, wanted in zip((o, dk[..., 1:], dv), expected, strict=True):
        assert_near(actual, wanted, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("deterministic", [False, True])
def test_scores_far_apart_choose_one_key_in_both_passes(device, dtype, deterministic):
    size = 1e4 if dtype == torch.float16 else 1e12
    q, k, v = torch.randn(3, 1, 2, 200, 64, device=device).to(dtype)
    q, k = q * size, k * size
    o, _, _, dv = with_gradients(lambda *x: attention(*x, deterministic=deterministic), q, k, v)
    truth = with_gradients(plain_attention, q.double(), k.double(), v.double())
    assert torch.equal(o.double(), truth[0])
    assert_near(dv, truth[3], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("way", ["dense", "blocks"])
def test_a_row_that_a_finite_bias_hides_gets_its_right_share(device, dtype, way):
    _, k, v = torch.randn(3, 2, 2, 80, 64, device=device).to(dtype)
    bias = torch.zeros(2, 1, 80, 80, device=device)
    bias[0, :, 3:20], bias[0, :, 70:] = -1e9, torch.finfo(torch.float32).min
    bias[0, :, :, 5] = -torch.inf
    live = torch.rand(5, 5).triu().bool().to(device)
    mask = live.repeat_interleave(16, 0).repeat_interleave(16, 1) if way == "blocks" else None
    layout = BlockLayout(live, 16) if way == "blocks" else None
    tensors = (torch.zeros_like(k), k, v, bias)
    actual = with_gradients(lambda *x: attention(*x[:3], bias=x[3], block_layout=layout), *tensors)
    # The softmax is that of the bias less its maximum, which f64 has exactly.
    level = bias.masked_fill(~mask, -torch.inf) if way == "blocks" else bias
    level = level.double().amax(-1, keepdim=True)
    truth = with_gradients(
        lambda *x: plain_attention(*x[:3], bias=x[3] - level, mask=mask),
        *(x.double() for x in tensors),
    )
    for pair in zip(actual, truth, strict=True):
        assert_near(*pair, dtype)


def test_a_log_sum_exp_merged_over_blocks_of_keys_gives_each_block_its_share(device):
    q, k, v, d_o = torch.randn(4, 1, 1, 40, 16, device=device)
    q[..., 0] = k[..., 0] = 14
    lse = plain_scores(q.double(), k.double()).logsumexp(-1).float()
    o, _, _, dv = with_gradients(plain_attention, q.double(), k.double(), v.double(), d_o=d_o)
    k, v = k[:, :, :20], v[:, :, :20]
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    kiln.kernel("attention_backward")(q, k, v, o.float(), lse, d_o, *gradients)
    torch.testing.assert_close(gradients[2].double(), dv[:, :, :20], rtol=0, atol=1e-4)


def test_an_infinite_f16_query_gives_nan_as_in_torch(device):
    q, k, v = torch.randn(3, 1, 1, 20, 64, device=device).half()
    q[0, 0, 3, 0] = torch.inf
    assert attention(q, k, v).isnan().any(-1).flatten().tolist() == [i == 3 for i in range(20)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_softmax_of_equal_values_of_any_size_is_even(device, dtype):
    x = every_size(dtype).to(device)
    x = torch.cat([x, -x])[:, None].repeat(1, 16)
    y = torch.empty_like(x)
    kiln.kernel("softmax")(x, y)
    assert torch.equal(y, torch.full_like(y, 1 / 16))
    blocks = x[:, None, None].repeat(1, 1, 16, 1)
    y = Softmax(torch.ones(1, 1, 1, dtype=torch.int64), 16)(blocks, scale=8.0)
    assert torch.equal(y, torch.full_like(y, 1 / 16))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("full", [slice(0), slice(128, 256), slice(None)])
def test_products_that_all_overflow_share_the_weight_under_a_mask(device, dtype, full):
    q, k, v = (
        torch.randn(1, 1, length, 16, device=device, dtype=dtype) for length in (70, 300, 300)
    )
    mask = torch.rand(1, 1, 70, 300, device=device) < 0.5
    mask[..., full] = True
    o = attention(q.abs() * 1e25, k.abs() * -1e25, v, mask=mask)
    assert_near(o, mask.double() @ v.double() / mask.sum(-1, keepdim=True), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("eps", [0, 1e-6])
def test_rms_norm_takes_values_whose_squares_overflow_or_underflow(device, dtype, eps):
    sizes = every_size(dtype).double()
    sizes = torch.cat([sizes, 1 / sizes])[:, None]
    x = (sizes * torch.linspace(-1, 1, 1500)).to(device, dtype)
    y = torch.empty_like(x)
    kiln.kernel("rms_norm")(x, y, eps=eps)
    truth = x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt()
    finfo = torch.finfo(dtype)
    torch.testing.assert_close(y.double(), truth, rtol=max(finfo.eps, 5e-6), atol=finfo.tiny)
