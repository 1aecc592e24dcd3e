"""Sums of 2^20 like terms, whose roundings all err the same way."""

import pytest
import torch
from plain_attention import with_gradients

import kiln
from kiln.compat.sparse_attention import MatMul, Softmax
from kiln.torch import attention

LONG = 2**20
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def assert_near(actual, truth, dtype=None):
    """Within 1e-5 in f32, and within one step of a 16-bit type."""
    allowed = max(torch.finfo(dtype or actual.dtype).eps, 1e-5)
    truth = torch.as_tensor(truth, dtype=torch.float64, device=actual.device).expand(actual.shape)
    torch.testing.assert_close(actual.double(), truth, rtol=allowed, atol=0)


def filled(value, *shape, like):
    return torch.full(shape, value, dtype=like[1], device=like[0])


@pytest.fixture(params=DTYPES)
def like(device, request):
    return device, request.param


@pytest.mark.parametrize("queries", [1, 9])
def test_attention_over_many_keys_gives_their_mean(like, queries):
    q, k = filled(0, 1, 1, queries, 8, like=like), filled(0, 1, 1, LONG, 8, like=like)
    v = torch.full_like(k, 0.1)
    assert_near(attention(q, k, v), v[0, 0, 0, 0])


def test_attention_rescales_the_earlier_part_of_a_long_sum(like):
    q, k = filled(1, 1, 1, 9, 8, like=like), filled(0, 1, 1, LONG // 4, 8, like=like)
    v = torch.full_like(k, 0.1)
    k[:, :, 200_000:200_256, 0], v[:, :, 200_000:200_256] = 7, 0.3
    weights = k[0, 0, :, 0].double().softmax(0)
    assert_near(attention(q, k, v, scale=1.0), weights @ v[0, 0, :, 0].double())


def test_gradients_add_up_over_many_queries_and_heads(like):
    q, k = filled(0.5, 1, 1024, 1024, 8, like=like), filled(0, 1, 1, 2, 8, like=like)
    v, d_o = torch.zeros_like(k), torch.full_like(q, 0.01)
    v[:, :, 0, 0], v[:, :, 1, 0] = 2, -2
    _, _, dk, dv = with_gradients(lambda *x: attention(*x, scale=1.0), q, k, v, d_o=d_o)
    total = LONG * d_o[0, 0, 0, 0].double()
    assert_near(dv, total / 2)
    assert_near(dk[:, :, 0], total / 2)


def test_the_gradient_of_a_query_adds_up_over_many_keys(like):
    q, k = filled(0, 1, 1, 9, 8, like=like), filled(0.1, 1, 1, LONG, 8, like=like)
    v, d_o = torch.zeros_like(k), torch.full_like(q, 256)
    k[:, :, ::2] *= -1
    v[..., 0] = k[..., 0].sign()
    _, dq, _, _ = with_gradients(
        lambda *x: attention(*x, scale=1.0, deterministic=True), q, k, v, d_o=d_o
    )
    assert_near(dq, 256 * k[0, 0, 1, 0].double())


def test_the_gradient_of_a_shared_bias_adds_up_over_many_queries(device):
    like = device, torch.float32
    q, k = filled(0, 1, 16, LONG // 16, 1, like=like), filled(0, 1, 1, 2, 1, like=like)
    v, bias = torch.tensor([2.0, -2], device=device).view(k.shape), torch.zeros_like(k).mT
    d_o = torch.full_like(q, 0.1)
    d_bias = with_gradients(lambda x: attention(q, k, v, bias=x), bias, d_o=d_o)[1]
    assert_near(d_bias[..., 0], 0.1 * LONG)


def test_a_matrix_product_may_be_very_deep(like):
    a, b = filled(0.1, 2, LONG, like=like), filled(0.3, LONG, 8, like=like)
    c = filled(0, 2, 8, like=like)
    kiln.kernel("matmul")(a, b, c)
    assert_near(c, LONG * a[0, 0].double() * b[0, 0].double())


def test_sparse_products_and_softmax_may_be_very_long(device):
    like, length = (device, torch.float32), LONG // 8
    one, row = (torch.ones(1, 1, n, dtype=torch.int64) for n in (1, length // 16))
    tall, blocks = (
        filled(1, 1, 1, length, 16, like=like),
        filled(0.1, 1, length // 16, 16, 16, like=like),
    )
    assert_near(MatMul(one, 16, "sdd")(tall.mT * 0.1, tall), 0.1 * length)
    assert_near(MatMul(row, 16, "dsd")(blocks, tall), 0.1 * length)
    blocks[..., 0] = 0.4
    dense = blocks[0].transpose(0, 1).flatten(1).double().softmax(-1)
    assert_near(Softmax(row, 16)(blocks)[0].transpose(0, 1).flatten(1), dense)


def test_softmax_and_rms_norm_take_very_long_rows(device):
    x = torch.full((2, 4 * LONG), 0.1, device=device)
    x[0, 0], x[1] = 0.4, torch.linspace(0, 1, 4 * LONG)
    y = torch.empty_like(x)
    kiln.kernel("softmax")(x, y)
    assert_near(y, x.double().softmax(-1))
    kiln.kernel("rms_norm")(x, y, eps=0)
    assert_near(y, x.double() / x.double().square().mean(-1, keepdim=True).sqrt())
