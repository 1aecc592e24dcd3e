"""Attention in FP8, beside f64 attention on the same quantized inputs."""

import pytest
import torch
from flash_helpers import refused_on, tables
from helpers import refused
from plain_attention import assert_accurate, plain_attention, plain_scores
from torch.testing import assert_close

from kiln.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from kiln.compat.flash_attn.layers.rotary import apply_rotary_emb
from kiln.torch import attention

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def quantized(x, kv_heads=2, dtype=E4M3):
    """For [batch, heads, length, dim]: the codes, their descales, and what they stand for."""
    groups = x.float().unflatten(1, (kv_heads, -1))
    descale = groups.abs().amax((2, 3, 4), keepdim=True) / 400
    codes = (groups / descale).to(dtype)
    return codes.flatten(1, 2), descale.flatten(1), (codes.double() * descale).flatten(1, 2)


def assert_within_fp8(actual, q, k, v, **options):
    """At most twice as far from the truth as attention in f32 whose weights are rounded to FP8."""
    truth = plain_attention(q, k, v, **options)
    scores = plain_scores(q.float(), k.float(), **options)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    values = v.float().repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    rounded = (256 * weights).to(E4M3).float() / 256 @ values / weights.sum(-1, keepdim=True)
    error, allowed = actual - truth, rounded.to(actual.dtype) - truth
    assert error.abs().max() <= 2 * allowed.abs().max()
    assert error.norm() <= 2 * allowed.norm()


def call_in_fp8(q, k, v, **options):
    codes, descales, exact = zip(*map(quantized, (q, k, v)), strict=True)
    named = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    return attention(*codes, **named, **options), exact


@pytest.mark.parametrize("spread", [1, 6])
def test_queries_in_fp8_err_no_more_than_rounded_weights(device, spread):
    q, (k, v) = torch.randn(2, 4, 333, 128) * spread, torch.randn(2, 2, 2, 333, 128)
    (o, lse), exact = call_in_fp8(*(x.to(device) for x in (q, k, v)), causal=True, return_lse=True)
    assert o.dtype == torch.bfloat16
    assert_within_fp8(o, *exact, causal=True)
    truth = plain_scores(*exact[:2], causal=True).logsumexp(-1)
    assert_close(lse.double(), truth, atol=2e-3 * spread, rtol=1e-3)


@pytest.mark.parametrize("dim", [64, 80, 256])
def test_other_head_dims_run_in_fp8(gpu, dim):
    q, k, v = torch.randn(3, 3, 2, 700, dim, device=gpu)
    o, exact = call_in_fp8(q, k, v)
    assert_within_fp8(o, *exact)


def test_many_small_weights_add_up_beside_a_large_one(gpu):
    q, (k, v) = torch.ones(1, 2, 600, 128), torch.randn(2, 1, 2, 40000, 128)
    k[:, :, 0] = 0.9
    o, exact = call_in_fp8(q.to(gpu), k.to(gpu), v.to(gpu) + 3)
    assert_close(o.double(), plain_attention(*exact), atol=0, rtol=0.02)


@pytest.mark.parametrize(("queries", "size"), [(1, 1), (2, 1e12), (3, 1e-12), (40, 1), (600, 1)])
def test_16_bit_queries_lose_nothing_to_keys_in_fp8(device, queries, size):
    q = (torch.randn(2, 8, queries, 128) * size).to(device, torch.bfloat16)
    (k, k_descale, keys), (v, v_descale, values) = (
        quantized(torch.randn(2, 2, 1200, 128, device=device) * x) for x in (1 / size, 1)
    )
    o = attention(q, k, v, k_descale=k_descale, v_descale=v_descale)
    assert o.dtype == q.dtype
    # The result's own rounding is up to 2^-8 of it.
    assert_close(o.double(), plain_attention(q.double(), keys, values), atol=2e-4, rtol=2**-8)


@pytest.mark.parametrize(("dtype", "dim"), [(E4M3, 128), (E5M2, 64)])
def test_new_tokens_are_rotated_and_quantized_into_pages(device, dtype, dim):
    lengths, width = [700, 0, 33], 50
    table = torch.randperm(3 * width, device=device).view(3, width).int()
    pool = (torch.randn(2, 3 * width, 16, 2, dim, device=device) * 8).to(dtype)
    q, k, v = torch.randn(3, 2, 8, dim).to(device, torch.float16).split([4, 2, 2], 2)
    descales = {"k_descale": torch.tensor([[1 / 8, 1 / 4]], device=device), "v_descale": 1 / 16}
    angles, before = tables(800, dim // 2, device), torch.tensor(lengths, device=device).int()
    expected = pool.float()

    o = flash_attn_with_kvcache(
        q, *pool, k, v, *angles, before, block_table=table, causal=True, **descales
    )
    q, k = (apply_rotary_emb(x, *angles, True, seqlen_offsets=before) for x in (q, k))
    scales = descales["k_descale"].view(2, 1), descales["v_descale"]
    for b, length in enumerate(lengths):
        positions = torch.arange(length + 2, device=device)
        slots = table[b, positions // 16] * 16 + positions % 16
        seen = []
        for cache, new, scale in zip(expected.flatten(1, 2), (k, v), scales, strict=True):
            cache[slots[-2:]] = (new[b].float() / scale).to(dtype).float()
            seen.append((cache[slots] * scale).half())
        result, *qkv = (x.transpose(0, 1)[None] for x in (o[b], q[b], *seen))
        assert_accurate(result, *qkv, causal="bottom_right")
    assert torch.equal(pool.float(), expected)


def test_packed_sequences_have_descales_of_their_own(device):
    parts = [[quantized(x.to(device)) for x in torch.randn(3, 1, 2, n, 64)] for n in (150, 7, 260)]
    codes = [
        torch.cat([part[i][0][0].float().transpose(0, 1) for part in parts]).to(E4M3)
        for i in range(3)
    ]
    named = {f"{x}_descale": torch.cat([part[i][1] for part in parts]) for i, x in enumerate("qkv")}
    offsets = torch.tensor([0, 150, 157, 417], device=device).int()
    o = flash_attn_varlen_func(*codes, offsets, offsets, 260, 260, **named)
    for part, result in zip(parts, o.split([150, 7, 260]), strict=True):
        assert_within_fp8(result.transpose(0, 1)[None], *(x[2] for x in part))


def test_descales_count_only_in_fp8_as_in_flash_attention_3(device):
    q, k, v = torch.randn(3, 1, 20, 2, 32).to(device, torch.float16)
    assert torch.equal(flash_attn_func(q, k, v, k_descale=3.0), flash_attn_func(q, k, v))
    with refused("keys and values must have one FP8 dtype"):
        attention(q, k, v, k_descale=3.0)


def test_what_fp8_cannot_do_is_refused(device):
    q, k, v = torch.randn(3, 2, 2, 333, 128).to(device).to(E4M3)
    with refused("but the queries are torch.float32"):
        attention(q.float(), k, v)
    with refused("argument 'k_descale' must be float32 on"):
        attention(q, k, v, k_descale=torch.ones(3, 2, device=device))
    with refused("dropout cannot be combined with FP8"):
        attention(q, k, v, dropout=0.1)
    with refused("argument 'q' requires a gradient"):
        attention(q.half().requires_grad_(), k, v)
    with refused_on(device, "'q_scale' times 'k_scale' cannot be negative, but is -2"):
        attention(q, k, v, causal=True, q_descale=1.0, k_descale=-2.0, v_descale=1.0)


@pytest.mark.parametrize("queries", [5, 90])
def test_groups_of_seven_heads_read_pages_with_descales_of_either_sign(device, queries):
    lengths, size = [1100, 0, 95], 24
    table = torch.randperm(3 * 46, device=device).view(3, 46).int()
    pool = (torch.randn(2, 3 * 46, size, 2, 128, device=device) * 8).to(E4M3)
    q = torch.randn(3, queries, 14, 128, device=device).half()
    descale = torch.tensor([[1, -1], [1, 1], [0, -2]], device=device) / 8
    o = flash_attn_with_kvcache(
        q,
        *pool,
        cache_seqlens=torch.tensor(lengths, device=device).int(),
        block_table=table,
        causal=True,
        k_descale=descale,
        v_descale=0.125,
    )
    assert not o[1].any()
    for b in (0, 2):
        k, v = pool.half()[:, table[b]].flatten(1, 2)[:, : lengths[b]]
        seen = o[b], q[b], k * descale[b].half()[:, None], v / 8
        assert_accurate(*(x.transpose(0, 1)[None] for x in seen), causal="bottom_right")
