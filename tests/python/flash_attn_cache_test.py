"""flash-attention's functions over a cache, beside f64 attention on each sequence's own keys."""

import itertools

import pytest
import torch
from flash_helpers import plain_rotary, refused_on, tables
from helpers import keys_loaded, refused
from plain_attention import assert_accurate, plain_scores
from torch.testing import assert_close

import kiln
from kiln.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from kiln.compat.flash_attn.layers.rotary import apply_rotary_emb

HEADS, KV_HEADS, DIM = 4, 2, 64


def randn(device, *tokens, heads=KV_HEADS):
    return torch.randn(*tokens, heads, DIM).to(device, torch.float16)


def ints(device, values):
    return torch.as_tensor(values).to(device, torch.int32)


def heads_first(*tensors):
    return [x.transpose(0, 1)[None] for x in tensors]


class Cache:
    """Keys and values, with NaN wherever no sequence has any."""

    def __init__(self, device, lengths, rows=None, starts=None, page_size=None, capacity=600):
        self.device, self.lengths, self.starts = device, lengths, starts or [0] * len(lengths)
        self.options = {"cache_leftpad": ints(device, starts)} if starts else {}
        if page_size:
            width = -(-capacity // page_size)
            table = torch.randperm(len(lengths) * width).view(-1, width)
            self.slots = (table[..., None] * page_size + torch.arange(page_size)).flatten(1)
            self.options["block_table"], shape = ints(device, table), (table.numel(), page_size)
        else:
            shape = len(lengths) + 2, capacity
            slots = torch.arange(shape[0] * capacity).view(shape)
            self.slots = slots[rows or range(len(lengths))]
            self.options |= {"cache_batch_idx": ints(device, rows)} if rows else {}
        self.kv = randn(device, 2, *shape).fill_(torch.nan)
        for b, (start, end) in enumerate(zip(self.starts, lengths, strict=True)):
            self.tokens()[:, self.slots[b, start:end]] = randn(device, 2, end - start)

    def tokens(self):
        return self.kv.flatten(1, 2)

    def of(self, b, added=0):
        return self.tokens()[:, self.slots[b, self.starts[b] : self.lengths[b] + added]]


LAYOUTS = {
    "rows": {},
    "chosen_and_padded_rows": {"rows": [4, 0, 2], "starts": [0, 37, 300]},
    "pages": {"page_size": 16},
    "odd_pages_with_padding": {"page_size": 7, "starts": [0, 37, 300]},
}


def test_pools_of_keys_and_values_may_be_views_of_one_a_page_apart(device):
    pool, (k, v) = randn(device, 7, 16), randn(device, 2, 2, 1)
    q, table = randn(device, 2, 1, heads=HEADS), ints(device, [[4, 0], [2, 2]])
    options = {"cache_seqlens": ints(device, [20, 3]), "block_table": table}
    apart = pool[:-1].clone(), pool[1:].clone()
    expected = flash_attn_with_kvcache(q, *apart, k, v, **options)
    assert torch.equal(flash_attn_with_kvcache(q, pool[:-1], pool[1:], k, v, **options), expected)
    assert torch.equal(pool[:-1:2], apart[0][::2])
    assert torch.equal(pool[1::2], apart[1][::2])


@pytest.mark.parametrize("added", [1, 70])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_new_keys_are_rotated_written_and_attended_to(device, layout, added):
    cache, interleaved = Cache(device, [0, 131, 600 - added], **LAYOUTS[layout]), added == 1
    q, (k, v) = randn(device, 3, added, heads=HEADS), randn(device, 2, 3, added)
    (cos, sin), lengths = tables(600, 16, device, q.dtype), ints(device, cache.lengths)
    expected, given = cache.tokens().clone(), [x.clone() for x in (q, k, lengths)]
    options = {"causal": True, "rotary_interleaved": interleaved, **cache.options}
    o = flash_attn_with_kvcache(q, *cache.kv, k, v, cos, sin, lengths, **options)

    assert all(map(torch.equal, (q, k, lengths), given))
    positions = lengths[:, None] + torch.arange(added, device=device)
    q, k = (plain_rotary(x, cos, sin, positions, interleaved).half() for x in (q, k))
    expected[:, cache.slots.gather(1, positions.cpu())] = torch.stack([k, v])
    assert_close(cache.tokens(), expected, equal_nan=True)
    for b in range(3):
        assert_accurate(*heads_first(o[b], q[b], *cache.of(b, added)), causal="bottom_right")


def test_without_a_band_every_query_is_rotated_as_the_first(device):
    cache, (cos, sin) = Cache(device, [40, 40]), tables(600, 16, device, torch.float16)
    q, (k, v) = randn(device, 2, 3, heads=HEADS), randn(device, 2, 2, 5)
    o = flash_attn_with_kvcache(q, *cache.kv, k, v, cos, sin, cache_seqlens=40)
    q = plain_rotary(q, cos, sin, torch.full((2, 3), 40, device=device), True).half()
    for b in range(2):
        assert_accurate(*heads_first(o[b], q[b], *cache.of(b, 5)))


@pytest.mark.parametrize("scale", [0.2, -0.2, 1e-50])
def test_scores_are_scaled_capped_sloped_and_windowed(device, scale):
    cache = Cache(device, [0, 131, 600], **LAYOUTS["chosen_and_padded_rows"])
    q, slopes = randn(device, 3, 3, heads=HEADS), torch.rand(3, HEADS, device=device) / 8
    o, lse = flash_attn_with_kvcache(
        q,
        *cache.kv,
        cache_seqlens=ints(device, cache.lengths),
        softmax_scale=scale,
        window_size=(100, 1),
        softcap=4.0,
        alibi_slopes=slopes,
        return_softmax_lse=True,
        **cache.options,
    )
    assert not o[0].any()
    assert lse[0].isposinf().all()
    for b in (1, 2):
        options = {"scale": scale, "window": (100, 1), "softcap": 4, "alibi_slopes": slopes[b]}
        assert_accurate(*heads_first(o[b], q[b], *cache.of(b)), **options)
        scores = plain_scores(*heads_first(q[b].double(), cache.of(b)[0].double()), **options)
        assert_close(lse[b], scores[0].logsumexp(-1).float(), atol=5e-3, rtol=0)


@pytest.mark.parametrize("num_splits", [0, 1])
def test_without_lengths_the_whole_cache_counts(device, num_splits):
    q, kv = randn(device, 2, 1, heads=HEADS), randn(device, 2, 2, 300)
    o = flash_attn_with_kvcache(q, *kv, num_splits=num_splits)
    assert_accurate(*(x.transpose(1, 2) for x in (o, q, *kv)))


def test_a_server_may_leave_sequences_of_its_batch_idle(device):
    cache = Cache(device, [20, 0], page_size=16)
    cache.options["block_table"][1] = cache.options["block_table"][0, 2:] = -1
    q, (k, v) = randn(device, 2, 1, heads=HEADS), randn(device, 2, 2, 1)
    options = {"cache_seqlens": ints(device, [20, -1]), "causal": True, **cache.options}
    o = flash_attn_with_kvcache(q, *cache.kv, k, v, **options)
    assert_accurate(*heads_first(o[0], q[0], *cache.of(0, 1)))
    assert not o[1].any()
    assert cache.kv.isfinite().sum() == 2 * 21 * KV_HEADS * DIM


@pytest.mark.parametrize("page_size", [1, 48, 256])
def test_packed_queries_attend_to_paged_keys(device, page_size):
    cache, ends = Cache(device, [90, 5, 0, 333], page_size=page_size), [0, 1, 1, 3, 140]
    q, k_ends = randn(device, 145, heads=HEADS), [0, *itertools.accumulate(cache.lengths)]
    offsets, options = ints(device, [ends, k_ends]), {"causal": True, **cache.options}
    o, lse, _ = flash_attn_varlen_func(
        q, *cache.kv, *offsets, 137, 333, return_attn_probs=True, **options
    )
    for b in (0, 3):
        rows = slice(*ends[b : b + 2])
        assert_accurate(*heads_first(o[rows], q[rows], *cache.of(b)), causal="bottom_right")
    assert not o[1:3].any()
    assert not o[140:].any()
    assert lse.isposinf().all(0).nonzero().flatten().tolist() == [1, 2, *range(140, 145)]

    with refused_on(device, "'k_offsets' gives 999 keys to sequence 3, but one holds at most"):
        too_many = ints(device, [0, 0, 0, 0, 999])
        flash_attn_varlen_func(
            q, *cache.kv, offsets[0], too_many, 137, 999, return_attn_probs=True, **options
        )
    with refused("argument 'q' requires a gradient"):
        flash_attn_varlen_func(q.requires_grad_(), *cache.kv, *offsets, 137, 333, **options)


def test_the_kernel_gives_packed_queries_rows_of_a_cache(device):
    cache, ends = Cache(device, [9, 131, 600], **LAYOUTS["chosen_and_padded_rows"]), [0, 2, 80, 81]
    q, o = randn(device, 2, 83, heads=HEADS)
    q_offsets, k_offsets = ints(device, [ends, [0, *itertools.accumulate(cache.lengths)]])
    kiln.kernel("attention")(
        *heads_first(q),
        *cache.kv.transpose(2, 3),
        *heads_first(o),
        causal=True,
        q_offsets=q_offsets,
        k_offsets=k_offsets,
        k_rows=cache.options["cache_batch_idx"],
        k_starts=cache.options["cache_leftpad"],
    )
    for b, rows in enumerate(itertools.starmap(slice, itertools.pairwise(ends))):
        assert_accurate(*heads_first(o[rows], q[rows], *cache.of(b)), causal="bottom_right")
    assert not o[81:].any()


BAD_CONTENTS = [
    (
        {"cache_seqlens": [3, 64]},
        "has 64 at index 1, and 1 keys are new, but the cache holds 0 to 64",
    ),
    ({"cache_seqlens": [-1, 3]}, "has -1 at index 0"),
    ({"cache_seqlens": [3, 2**31 - 1]}, "has 2147483647 at index 1"),
    ({"cache_batch_idx": [0, 2]}, "has 2 at index 1, but the cache has 2 rows"),
    ({"cache_batch_idx": [-1, 0]}, "has -1 at index 0, but the cache has 2 rows"),
    ({"cache_leftpad": [0, 4]}, "has 4 at index 1, but that sequence has 3 keys"),
    ({"block_table": [[0], [2]]}, "has 2 at [1, 0], but 'k' has 2 pages"),
    ({"block_table": [[0, -1], [1, -1]], "cache_seqlens": [3, 64]}, "has -1 at [1, 1]"),
    ({"block_table": [[0], [1]], "cache_seqlens": [3, 64]}, "has 64 at index 1"),
]


@pytest.mark.parametrize(("contents", "message"), BAD_CONTENTS)
def test_bad_lengths_and_indices_are_errors_and_overwrite_nothing(device, contents, message):
    q, new, kv = randn(device, 2, 1, heads=HEADS), randn(device, 2, 2, 1), randn(device, 2, 2, 64)
    options = {name: ints(device, x) for name, x in ({"cache_seqlens": [3, 3]} | contents).items()}
    before = kv.clone()
    with refused_on(device, message):
        flash_attn_with_kvcache(q, *kv, *new, causal=True, **options)
    assert torch.equal(kv, before)


def test_errors_name_the_callers_argument():
    q, kv = randn("cpu", 2, 1, heads=HEADS), randn("cpu", 2, 2, 64)
    with refused("argument 'cache_seqlens' has 65 at index 1"):
        flash_attn_with_kvcache(q, *kv, cache_seqlens=ints("cpu", [3, 65]), causal=True)


def test_bad_arguments_overwrite_nothing(device):
    q, new, kv = randn(device, 2, 1, heads=HEADS), randn(device, 2, 2, 1), randn(device, 2, 2, 64)
    (cos, sin), pair = tables(3, 16, device, q.dtype), ints(device, [0, 1])
    good = {
        "q": q,
        "k_cache": kv[0],
        "v_cache": kv[1],
        "k": new[0],
        "v": new[1],
        "cache_seqlens": 3,
    }
    before = kv.clone()
    for message, changes in {
        "'cache_seqlens' is 64 and 1 keys are new": {"cache_seqlens": 64},
        "'k' needs 'cache_seqlens'": {"cache_seqlens": None},
        "argument 'v' must be a torch tensor": {"v": None},
        "need new keys": {"k": None, "v": None, "rotary_cos": cos, "rotary_sin": sin},
        "sin' go together": {"rotary_cos": cos},
        "needs 4 positions": {"rotary_cos": cos, "rotary_sin": sin},
        "a multiple of its heads": {"q": q[:, :, :3]},
        "but they are float32": {"q": q.float()},
        "'alibi_slopes' must be float32 [4] or [2, 4]": {"alibi_slopes": torch.ones(3).to(device)},
        "'softmax_scale' must be finite": {"softmax_scale": torch.nan},
        "'softcap' is 1e-50, too small": {"softcap": 1e-50},
        "cannot be combined": {"cache_batch_idx": pair, "block_table": pair[:, None]},
        "argument 'q' requires a gradient": {"q": q.clone().requires_grad_()},
    }.items():
        with refused_on(device, message):
            flash_attn_with_kvcache(**good | changes, causal=True)
    assert torch.equal(kv, before)


class Decoder:
    """Steps whose inputs stay at the same addresses."""

    def __init__(self, device, layout):
        torch.manual_seed(1)
        self.cache = Cache(device, [0, 131, 595], **LAYOUTS[layout])
        self.lengths = ints(device, self.cache.lengths)
        self.inputs = randn(device, 3, 1, heads=HEADS + 2 * KV_HEADS)
        self.tables = tables(600, 16, device, torch.float16)

    def step(self):
        q, k, v = self.inputs.split([HEADS, KV_HEADS, KV_HEADS], 2)
        arguments = q, *self.cache.kv, k, v, *self.tables, self.lengths
        o = flash_attn_with_kvcache(*arguments, causal=True, **self.cache.options)
        self.lengths += 1
        self.inputs.copy_(self.inputs.roll(1, 3))
        return o


def test_decoding_compiles_nothing_after_its_first_step(device):
    decoder = Decoder(device, "pages")
    decoder.step()
    loaded = keys_loaded()
    assert all(decoder.step().isfinite().all() for _ in range(4))
    assert keys_loaded() == loaded


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_captured_step_follows_the_lengths_until_the_cache_is_full(gpu, layout):
    eager, captured = Decoder(gpu, layout), Decoder(gpu, layout)
    assert torch.equal(captured.step(), eager.step())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = captured.step()
    for _ in range(4):
        graph.replay()
        assert torch.equal(o, eager.step())
    # The pages hold a little more than the tables have positions.
    with refused_on(gpu, "needs 601 positions" if "pages" in layout else "has 600 at index 2"):
        graph.replay()
    assert_close(captured.cache.kv, eager.cache.kv, rtol=0, atol=0, equal_nan=True)


def test_nothing_waits_for_the_gpu(gpu):
    decoder = Decoder(gpu, "pages")
    q, kv = randn(gpu, 3, 1, heads=HEADS), randn(gpu, 2, 3, 64)
    new, offsets = randn(gpu, 2, 3, 1), ints(gpu, [[0, 1, 2, 3], [0, 0, 131, 726]])

    def calls():
        yield decoder.step()
        yield flash_attn_with_kvcache(q, *kv, *new, cache_seqlens=5, return_softmax_lse=True)[0]
        paged = q[:, 0], *decoder.cache.kv, *offsets, 1, 595
        yield flash_attn_varlen_func(*paged, causal=True, **decoder.cache.options)
        yield apply_rotary_emb(q, *decoder.tables, seqlen_offsets=decoder.lengths)

    list(calls())
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = list(calls())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(o.isfinite().all() for o in results)


@pytest.mark.parametrize("layout", ["rows", "pages"])
def test_a_step_compiles_as_one_graph(device, layout):
    eager, compiled = Decoder(device, layout), Decoder(device, layout)
    step = torch.compile(compiled.step, backend="aot_eager", fullgraph=True)
    assert all(torch.equal(step(), eager.step()) for _ in range(2))
    assert_close(compiled.cache.kv, eager.cache.kv, rtol=0, atol=0, equal_nan=True)
