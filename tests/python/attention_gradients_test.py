"""Training through attention. Each new key costs two compiles, so a case takes many options."""

import functools

import pytest
import torch
import torch._inductor.config
from helpers import refused
from plain_attention import (
    assert_same_bits,
    assert_trains_accurately,
    inputs,
    plain_attention,
    plain_scores,
    with_gradients,
)
from torch.utils.checkpoint import checkpoint

import kiln
from kiln.compat import flash_attn, flash_attn_triton
from kiln.torch import attention, scaled_dot_product_attention


def heads_first(function):
    """One of flash-attention's functions, on [batch, heads, length, dim]."""

    def call(q, k, v, *others, **options):
        tensors = (x.transpose(1, 2) for x in (q, k, v))
        return function(*tensors, *others, **options).transpose(1, 2)

    return call


def assert_follows_plain(q, k, v, *bias, **options):
    def through(function):
        return lambda q, k, v, bias=None: function(q, k, v, bias=bias, **options)

    assert_trains_accurately(through(attention), through(plain_attention), q, k, v, *bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_gradients_of_grouped_heads(dtype, device):
    for queries, keys, kv_heads in [(37, 150, 2), (203, 113, 1), (130, 130, 4)]:
        assert_follows_plain(*inputs(device, dtype, queries, keys, kv_heads))


@pytest.mark.parametrize("causal", [False, "bottom_right"])
def test_few_tiles_of_keys_share_their_queries_among_programs(causal, device):
    for heads, kv_heads, queries, keys in [(7, 1, 700, 700), (2, 2, 2100, 77), (6, 2, 513, 900)]:
        shapes = [(heads, queries), (kv_heads, keys), (kv_heads, keys)]
        q, k, v = (torch.randn(2, *shape, 128).to(device, torch.bfloat16) for shape in shapes)
        assert_follows_plain(q, k, v, causal=causal)


WIDTHS = [(128, 128), (80, 80), (192, 128), (160, 160), (256, 256), (320, 64), (512, 512), (20, 48)]


@pytest.mark.parametrize(("dim", "v_dim"), WIDTHS)
def test_causal_gradients_at_each_width(dim, v_dim, device):
    for queries, keys, corner in [(150, 70, "bottom_right"), (70, 150, "top_left")]:
        shapes = [(queries, dim), (keys, dim), (keys, v_dim)]
        q, k, v = (torch.randn(1, 2, *shape).to(device, torch.bfloat16) for shape in shapes)
        assert_follows_plain(q, k, v, causal=corner)


def test_gradients_under_every_option(device):
    q, k, v = inputs(device, kv_heads=2)
    bias = torch.randn(2, 4, 37, 150, device=device)
    options = {
        "mask": torch.rand(37, 150, device=device) > 0.2,
        "alibi_slopes": torch.rand(2, 4, device=device) / 8,
        "window": (40, 7),
        "softcap": 3,
    }
    for scale in (0.25, -0.1):
        assert_follows_plain(q, k, v, bias, scale=scale, **options)


def test_gradients_of_one_query_and_of_none(device):
    assert_follows_plain(*inputs(device, queries=1))
    for queries, keys in [(0, 20), (20, 0)]:
        results = with_gradients(attention, *inputs(device, queries=queries, keys=keys))
        assert not any(x.any() for x in results)


@pytest.mark.parametrize("shape", [(1, 2, 4, 4), (2, 1, 1, 4), (4, 4)])
def test_a_learned_bias_gets_its_gradient_summed_over_what_repeats(shape, device):
    q, k, v = torch.randn(3, 2, 2, 4, 16, device=device)
    assert_follows_plain(q, k, v, torch.randn(shape, device=device))


def test_a_row_with_no_key_has_no_gradient_and_adds_none(device):
    q, k, v = torch.randn(3, 1, 1, 2, 16, device=device)

    def gradients(q, hidden):
        bias = torch.tensor([[0, 0], [hidden, hidden]], device=device)
        return with_gradients(lambda q, k, v, b: attention(q, k, v, bias=b), q, k, v, bias)

    o, dq, dk, dv, d_bias = gradients(q, -torch.inf)
    assert not any(x[..., 1, :].any() for x in (o, dq, d_bias))
    d_o = with_gradients(torch.clone, o)[1][:, :, :1]
    alone = with_gradients(plain_attention, q[:, :, :1], k, v, d_o=d_o)
    torch.testing.assert_close([dq[:, :, :1], dk, dv], alone[1:])
    assert all(x.isfinite().all() for x in gradients(q, torch.finfo(torch.float32).min))


def test_gradients_pass_through_the_log_sum_exp(device):
    def in_two_parts(q, k, v):
        halves = [
            attention(q, *pair, return_lse=True)
            for pair in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
        ]
        o, lse = (torch.stack(parts) for parts in zip(*halves, strict=True))
        return (lse.softmax(0)[..., None] * o).sum(0)

    q, k, v = inputs(device, torch.float32)
    assert_trains_accurately(in_two_parts, plain_attention, q, k, v)
    assert_trains_accurately(
        lambda q, k: attention(q, k, v, return_lse=True)[1],
        lambda q, k: plain_scores(q, k).logsumexp(-1),
        q,
        k,
    )


def test_the_gradient_of_a_sum_and_of_a_shared_input(device):
    x = inputs(device, torch.float32)[0].requires_grad_()
    actual, truth = (
        torch.autograd.grad(function(y, y, y).sum(), x)
        for function, y in [(attention, x / 4), (plain_attention, x.double() / 4)]
    )
    torch.testing.assert_close(actual, truth)


@pytest.mark.parametrize("kv_heads", [4, 1])
def test_deterministic_gradients_repeat_to_the_bit(kv_heads, device):
    q, k, v = (
        torch.randn(1, h, 1024, 64).to(device, torch.float16) for h in (4, kv_heads, kv_heads)
    )
    asking = functools.partial(attention, deterministic=True)
    first = with_gradients(asking, q, k, v)
    for _ in range(10):
        assert_same_bits(with_gradients(asking, q, k, v), first)
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(10):
            assert_same_bits(with_gradients(scaled_dot_product_attention, q, k, v), first)
    finally:
        torch.use_deterministic_algorithms(False)
    flash = functools.partial(heads_first(flash_attn.flash_attn_func), deterministic=True)
    assert_same_bits(with_gradients(flash, q, k, v), first)
    assert_trains_accurately(asking, plain_attention, q, k, v)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_what_has_no_gradient_says_so():
    q, k, v = (x.requires_grad_() for x in inputs("cpu", torch.float32))
    with refused("argument 'alibi_slopes' requires a gradient, but can have none"):
        attention(q, k, v, alibi_slopes=torch.ones(4, requires_grad=True))
    with refused("argument 'scale' requires a gradient, but can have none"):
        attention(q, k, v, scale=torch.ones((), requires_grad=True))
    (dq,) = torch.autograd.grad(attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(kiln.Error, match="its gradients have no gradient of their own"):
        dq.square().sum().backward()
    with pytest.raises(kiln.Error, match="no forward-mode derivative"):
        torch.func.jvp(attention, (q, k, v), (q, k, v))
    first = torch.func.grad(lambda q: attention(q, k, v).sum())
    with pytest.raises(kiln.Error, match="its gradients have no gradient of their own"):
        torch.func.grad(lambda q: first(q).sum())(q)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        attention(q, k, v)
        with pytest.raises(kiln.Error, match="no forward-mode derivative"):
            attention(q, k, torch.autograd.forward_ad.make_dual(v, v))


@pytest.mark.parametrize("longest", [137, 837])
def test_packed_sequences_get_their_own_gradients(longest, device):
    q_ends, k_ends = [0, 3, 3, 3 + longest], [0, 70, 75, 220]
    offsets = torch.tensor([q_ends, k_ends], dtype=torch.int32, device=device)
    shapes = [(longest + 8, 4), (230, 2, 2)]
    q, kv = (torch.randn(*shape, 64).to(device, torch.float16) for shape in shapes)

    def plain(q, kv):
        o = torch.zeros_like(q)
        for i in (0, 2):
            rows, keys = slice(*q_ends[i : i + 2]), slice(*k_ends[i : i + 2])
            parts = q[None, rows], *kv[None, keys].unbind(2)
            o[rows] = heads_first(plain_attention)(*parts, causal="bottom_right")[0]
        return o

    def ours(q, kv):
        return flash_attn.flash_attn_varlen_kvpacked_func(
            q, kv, *offsets, longest, 145, causal=True
        )

    assert_trains_accurately(ours, plain, q, kv)


@pytest.mark.parametrize(
    ("ends", "longest", "problem"),
    [
        ([0, 20], (-1, 20), "argument 'max_q_len' cannot be negative, but got -1"),
        ([0, 20], (20, -1), "argument 'max_k_len' cannot be negative, but got -1"),
        ([], (20, 20), "'q_offsets' is empty"),
    ],
)
def test_a_packing_that_cannot_be_right_is_refused(ends, longest, problem):
    q, offsets = torch.randn(20, 4, 64).half(), torch.tensor(ends, dtype=torch.int32)
    with refused(problem):
        with_gradients(
            lambda q: flash_attn.flash_attn_varlen_func(q, q, q, offsets, offsets, *longest), q
        )


def test_the_triton_functions_train_a_fused_projection_and_a_bias(device):
    qkv = torch.randn(2, 70, 3, 4, 64).to(device, torch.float16)
    assert_trains_accurately(
        lambda qkv, bias: flash_attn_triton.flash_attn_qkvpacked_func(qkv, bias, True),
        lambda qkv, bias: heads_first(plain_attention)(
            *qkv.unbind(2), bias=bias, causal="top_left"
        ),
        qkv,
        torch.randn(1, 4, 1, 70).to(device, torch.float16),
    )


FRONT_ENDS = [
    functools.partial(attention, dropout=0.25, causal=True),
    functools.partial(scaled_dot_product_attention, dropout_p=0.25, is_causal=True),
    functools.partial(heads_first(flash_attn.flash_attn_func), dropout_p=0.25, causal=True),
    heads_first(flash_attn_triton.flash_attn_func),
]


def every_front_end(q, k, v):
    """With keys that fit one tile, so that no sum's order can vary."""
    with torch.autocast(q.device.type, torch.bfloat16):
        return sum(function(q, k, v).float() for function in FRONT_ENDS)


def seeded_gradients(function, *tensors):
    torch.manual_seed(5)
    return with_gradients(function, *tensors)


def test_every_front_end_follows_autocast(device):
    q, k, v = inputs(device, torch.float32, 30, 30)
    for function in FRONT_ENDS:
        with torch.autocast(device, torch.bfloat16):
            o, *gradients = seeded_gradients(function, q, k, v.bfloat16())
        expected = seeded_gradients(function, q.bfloat16(), k.bfloat16(), v.bfloat16())
        assert [x.dtype for x in (o, *gradients[:2])] == [torch.bfloat16, q.dtype, k.dtype]
        assert_same_bits([x.bfloat16() for x in (o, *gradients)], expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_every_front_end(reentrant, device):
    tensors = [x.requires_grad_() for x in inputs(device, torch.float32, 30, 30)]
    o, *expected = seeded_gradients(every_front_end, *tensors)
    d_o = with_gradients(torch.clone, o)[1]
    torch.manual_seed(5)
    checkpoint(every_front_end, *tensors, use_reentrant=reentrant).backward(d_o)
    assert_same_bits([x.grad for x in tensors], expected)


# Otherwise a compiled checkpoint draws from generators of its own on a GPU.
@torch._inductor.config.patch(fallback_random=True)
def test_every_front_end_traces_with_no_graph_break(device):

    def model(q, k, v):
        return checkpoint(every_front_end, q, k, v, use_reentrant=False)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (30, 19):
        q, k, v = inputs(device, torch.float32, length, length)
        torch.testing.assert_close(
            seeded_gradients(compiled, q, k, v), seeded_gradients(model, q, k, v)
        )


def test_inductor_compiles_both_directions(gpu):
    def model(qkv, bias):
        return attention(*qkv.permute(2, 0, 3, 1, 4), bias=bias, causal=True) * 2

    def plain(qkv, bias):
        return plain_attention(*qkv.permute(2, 0, 3, 1, 4), bias=bias, causal="top_left") * 2

    qkv, bias = (torch.randn(s).to(gpu, torch.float16) for s in [(2, 70, 3, 4, 64), (1, 4, 1, 70)])
    assert_trains_accurately(torch.compile(model, fullgraph=True), plain, qkv, bias)
