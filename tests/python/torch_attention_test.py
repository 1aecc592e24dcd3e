"""kiln.torch's two attention functions. The kernel's own tests cover its shapes and schedules."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import keys_loaded, refused
from plain_attention import assert_accurate, inputs, with_gradients
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from kiln.torch import attention, scaled_dot_product_attention


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_grouped_heads_match_plain_attention(dtype, device):
    q, k, v = inputs(device, dtype, kv_heads=2)
    assert_accurate(attention(q, k, v), q, k, v)


def test_every_option_reaches_the_kernel(device):
    q, k, v = inputs(device)
    options = {
        "bias": torch.randn(4, 1, 150, device=device),
        "mask": torch.rand(37, 150, device=device) > 0.2,
        "alibi_slopes": torch.rand(4, device=device) / 8,
        "scale": np.float32(0.25),
        "window": (torch.tensor(40), 7),
        "softcap": 3,
    }
    assert_accurate(attention(q, k, v, **options), q, k, v, **options)


def test_each_function_keeps_its_causal_corner(device):
    q, k, v = (torch.zeros(1, 1, n, 64, dtype=torch.float16, device=device) for n in (2, 5, 5))
    v += torch.arange(5, device=device)[:, None]
    assert attention(q, k, v, causal="bottom_right")[0, 0, :, 0].tolist() == [1.5, 2]
    assert attention(q, k, v, causal="top_left")[0, 0, :, 0].tolist() == [0, 0.5]
    assert scaled_dot_product_attention(q, k, v, is_causal=True)[0, 0, :, 0].tolist() == [0, 0.5]
    with refused("causal=True is ambiguous for 2 queries and 5 keys"):
        attention(q, k, v, causal=True)


def test_a_row_with_no_key_is_zero_and_a_finite_bias_stays_finite(device):
    q, k, v = inputs(device, torch.float32)
    bias = torch.zeros(37, 150, device=device)
    bias[1] = -torch.inf
    bias[2] = torch.finfo(torch.float32).min
    o, lse = attention(q, k, v, bias=bias, return_lse=True)
    assert not o[:, :, 1].any()
    assert o.isfinite().all()
    torch.testing.assert_close(lse, (q @ k.mT / 8 + bias).logsumexp(-1))


def test_huge_float32_scores_pick_their_key(device):
    q, k, v = inputs(device, torch.float32)
    best = (q.double() @ k.double().mT).argmax(-1, keepdim=True)
    torch.testing.assert_close(attention(q * 1e6, k * 1e6, v), v.take_along_dim(best, 2))


def test_an_optional_argument_makes_a_second_key(device):
    q, k, v = torch.randn(3, 1, 1, 4, 24, device=device)
    bias = torch.randn(4, 4, device=device)
    before = keys_loaded()
    for given in (bias, None, bias):
        assert_accurate(attention(q, k, v, bias=given), q, k, v, bias=given)
    assert keys_loaded() == before + 2


def test_all_lengths_share_two_keys(device):
    q, k, v = torch.randn(3, 1, 1, 512, 32, dtype=torch.float16, device=device)
    before = keys_loaded()
    for length in range(1, 513):
        o = attention(*(x[:, :, :length].clone() for x in (q, k, v)), causal=True)
    assert keys_loaded() <= before + 2
    assert_accurate(o, q, k, v, causal="top_left")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": None}, "argument 'q' must be a torch tensor, but got the NoneType None"),
        ({"k": torch.ones(4, 64)}, "argument 'k' must be [batch, heads, length, dim]"),
        ({"v": torch.ones(2, 4, 150, 64)}, "argument 'v' must have the dtype of 'q'"),
        ({"causal": "left"}, "argument 'causal' must be a bool"),
        ({"scale": "x"}, "argument 'scale' must be a real scalar, but got the str 'x'"),
        ({"dropout": -0.1}, "argument 'dropout' must be from 0 to 1, but got -0.1"),
        ({"block_layout": torch.ones(3, 10)}, "argument 'block_layout' must be a BlockLayout"),
        ({"window": 3}, "argument 'window' must be a pair"),
        ({"bias": torch.ones(37, 149)}, "argument 'bias' must have size 150 or 1 on axis 3"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with refused(f"attention: {message}"):
        attention(**dict(zip("qkv", inputs("cpu"), strict=True)) | arguments)


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "mask_shape", "options"),
    [
        ((37,), (50,), None, {"scale": -0.1}),
        ((3, 37), (3, 50), (37, 50), {}),
        ((2, 4, 37), (1, 1, 50), None, {"scale": 0.0}),
        ((2, 4, 37), (2, 2, 50), None, {"enable_gqa": True}),
        ((2, 3, 4, 37), (2, 1, 4, 50), (3, 1, 1, 50), {}),
        ((2, 3, 4, 37), (2, 3, 4, 50), (37, 50), {}),
    ],
)
def test_sdpa_broadcasts_as_torch_does(q_shape, k_shape, mask_shape, options, device):
    q, k, v = (torch.randn(*shape, 64) for shape in (q_shape, k_shape, k_shape))
    masks = [torch.randn(mask_shape), torch.rand(mask_shape) > 0.3] if mask_shape else [None]
    for mask in masks:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = F.scaled_dot_product_attention(q, k, v, mask, **options)
        given = (x if x is None else x.to(device) for x in (q, k, v, mask))
        torch.testing.assert_close(scaled_dot_product_attention(*given, **options).cpu(), expected)


def test_sdpa_broadcasts_one_head_of_keys_or_values(device):
    q, k, v = inputs(device, torch.float32)
    for keys, values in ((k[:, :1], v), (k, v[:, :1])):
        o = scaled_dot_product_attention(q, keys, values)
        assert_accurate(o, q, keys.expand_as(k), values.expand_as(v))


@pytest.mark.parametrize(
    ("make", "corner"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)
def test_sdpa_takes_torchs_causal_biases(make, corner, device):
    q, k, v = inputs(device)
    bias = make(37, 150)
    traced = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="eager")
    for function in (scaled_dot_product_attention, traced):
        assert_accurate(function(q, k, v, bias), q, k, v, causal=corner)
    with refused("'attn_mask' is for 37 queries and 150 keys, but there are 37 and 37"):
        scaled_dot_product_attention(q, q, q, bias)
    with refused("so 'is_causal' must be False"):
        scaled_dot_product_attention(q, k, v, bias, is_causal=True)
    with refused("argument 'bias' is a CausalBias, which holds no values"):
        attention(q, k, v, bias=bias)


@pytest.mark.parametrize(
    "options", [{"dropout_p": 1}, {"dropout_p": 1 - 1e-12}, {"dropout_p": False}, {"scale": 1e-60}]
)
def test_sdpa_takes_the_extreme_values_that_torch_takes(options, device):
    q, k, v = inputs(device, torch.float32)
    actual, truth = (
        with_gradients(functools.partial(function, **options), *tensors)
        for function, tensors in [
            (scaled_dot_product_attention, (q, k, v)),
            (F.scaled_dot_product_attention, (x.cpu().double() for x in (q, k, v))),
        ]
    )
    torch.testing.assert_close(actual, [x.to(q) for x in truth])


def test_sdpa_shares_keys_and_values_among_different_numbers_of_heads(device):
    q, k, v = (torch.randn(1, heads, 20, 64, device=device) for heads in (12, 2, 3))
    assert_accurate(scaled_dot_product_attention(q, k, v, enable_gqa=True), q, k, v)


def test_sdpa_follows_autocast_and_refuses_what_it_lacks(device):
    q, k, v = inputs(device, torch.float32, kv_heads=2)
    with torch.autocast(device, torch.bfloat16):
        o = scaled_dot_product_attention(q, k, v, enable_gqa=True)
    assert_accurate(o, q.bfloat16(), k.bfloat16(), v.bfloat16())
    with refused("pass enable_gqa=True"):
        scaled_dot_product_attention(q, k, v)
    with refused("argument 'dropout_p' must be from 0 to 1, but got 1.5"):
        scaled_dot_product_attention(q, q, q, dropout_p=1.5)


def test_sdpa_lays_its_result_out_as_the_query_is(device):
    q, k, v = inputs(device)
    o = scaled_dot_product_attention(q.transpose(1, 2).contiguous().transpose(1, 2), k, v)
    assert o.transpose(1, 2).is_contiguous()
    assert_accurate(o, q, k, v)
    assert scaled_dot_product_attention(q, k, v).is_contiguous()


def test_decoding_can_be_captured_with_its_workspace(gpu):
    q, k, v = inputs(gpu, queries=1, keys=4096)
    attention(q, k, v)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = attention(q, k, v)
    q.normal_()
    graph.replay()
    assert_accurate(o, q, k, v)
