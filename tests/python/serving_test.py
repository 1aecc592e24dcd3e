"""Split keys and pages at the sizes of a server, beside f64 attention on each sequence's keys."""

import itertools

import pytest
import torch
from plain_attention import assert_accurate

from kiln.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from kiln.torch import attention


def randn(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def pages_for(device, lengths, size, dim):
    """A pool with NaN wherever no sequence has a key, its table, and each sequence's part of it."""
    counts = [-(-length // size) for length in lengths]
    order = torch.randperm(sum(counts) + 1, device=device)[1:].split(counts)
    pool = randn(device, 2, sum(counts) + 1, size, 2, dim).fill_(torch.nan)
    table = torch.full((len(lengths), max(counts) + 1), 2**31 - 1, device=device).int()
    parts = [randn(device, 2, length, 2, dim) for length in lengths]
    for row, pages, part in zip(table, order, parts, strict=True):
        row[: len(pages)] = pages
        slots = (pages[:, None] * size + torch.arange(size, device=device)).flatten()
        pool.flatten(1, 2)[:, slots[: part.shape[1]]] = part
    return pool, table, parts


def check_each(outputs, queries, parts, **options):
    for o, q, part in zip(outputs, queries, parts, strict=True):
        if part.shape[1] == 0 or len(q) == 0:
            assert not o.any()
            continue
        tensors = (x.transpose(0, 1)[None] for x in (o, q, *part))
        assert_accurate(*tensors, causal="bottom_right", **options)


@pytest.mark.parametrize(("queries", "size"), [(1, 16), (12, 48), (2, 5), (100, 16), (600, 32)])
def test_one_long_sequence_among_short_ones(device, queries, size):
    lengths = [9000 if device == "cuda" else 1500, 0, 700, 601, 1024]
    pool, table, parts = pages_for(device, lengths, size, 128)
    q, lengths = randn(device, 5, queries, 8, 128), torch.tensor(lengths, device=device).int()
    o = flash_attn_with_kvcache(q, *pool, cache_seqlens=lengths, block_table=table, causal=True)
    check_each(o, q, parts)


@pytest.mark.parametrize("longest", [1, 900])
def test_more_sequences_than_programs(device, longest):
    lengths = torch.randint(longest, (300 if device == "cuda" else 140,)) + 1
    pool, table, parts = pages_for(device, lengths.tolist(), 16, 128)
    q, lengths = randn(device, len(lengths), 1, 8, 128), lengths.to(device).int()
    o = flash_attn_with_kvcache(q, *pool, cache_seqlens=lengths, block_table=table, causal=True)
    stacked = [torch.cat([x, x.new_zeros(2, longest - x.shape[1], 2, 128)], 1) for x in parts]
    mask = (torch.arange(longest, device=device) < lengths[:, None])[:, None, None]
    k, v = torch.stack(stacked, 1).transpose(2, 3)
    assert_accurate(o.transpose(1, 2), q.transpose(1, 2), k, v, mask=mask)


@pytest.mark.parametrize("counts", [[1, 1, 0, 1, 30], [1, 300, 1, 70, 2]])
def test_a_batch_may_mix_prompts_and_single_tokens(device, counts):
    lengths = [3000, 500, 40, 129, 30]
    pool, table, parts = pages_for(device, lengths, 16, 64)
    q = randn(device, sum(counts), 6, 64)
    offsets = [
        torch.tensor([0, *itertools.accumulate(x)], device=device).int() for x in (counts, lengths)
    ]
    o = flash_attn_varlen_func(
        q, *pool, *offsets, 300, 3000, causal=True, window_size=(2000, 0), block_table=table
    )
    check_each(o.split(counts), q.split(counts), parts, window=(2000, 0))


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys"), [(1, 7, 1, 20000), (45, 4, 3, 1300), (1, 2, 260, 4100)]
)
@pytest.mark.parametrize("dim", [80, 256])
def test_any_number_of_queries_may_split_its_keys(gpu, batch, heads, queries, keys, dim):
    q, (k, v) = randn(gpu, batch, 2 * heads, queries, dim), randn(gpu, 2, batch, 2, keys, dim)
    o = attention(q, k, v, causal="bottom_right")
    assert_accurate(o, q, k, v, causal="bottom_right")
    assert all(torch.equal(attention(q, k, v, causal="bottom_right"), o) for _ in range(20))
