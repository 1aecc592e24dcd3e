"""Kernels that are one call of `attend`, trained by their derivatives, and attention's sinks."""

import pytest
import torch
from plain_attention import assert_same_bits, plain_scores, plain_softmax, with_gradients
from torch.testing import assert_close

import kiln
import kiln.torch

KERNEL = """import attention

kernel user<T: f16 | bf16 | f32>(
    q: T[b, h, m, const d], k: T[b, g, n, d], v: T[b, g, n, d], {parameters}
    o: out T[b, h, m, d]) {{
  attend(q, k, v, o, {options})
}}"""


def user(options, parameters=""):
    text = KERNEL.format(options=options, parameters=parameters)
    return kiln.torch.differentiable(kiln.parse(text))


def inputs(device, dtype=torch.float32, queries=70, keys=150):
    q, (k, v) = torch.randn(2, 4, queries, 16), torch.randn(2, 2, 2, keys, 16)
    return [x.to(device, dtype) for x in (q, k, v)]


def positions(q, k):
    queries, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    return queries[:, None], keys


def weigh(scores, v, sinks=None):
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    weights = plain_softmax(scores)[..., : v.shape[2]]
    return weights @ v.repeat_interleave(scores.shape[1] // v.shape[1], dim=1)


def assert_trains_like(ours, plain, *tensors, tolerance=2e-5):
    expected = with_gradients(plain, *(x.double() for x in tensors))
    for i, (x, y) in enumerate(zip(with_gradients(ours, *tensors), expected, strict=True)):
        allowed = tolerance * max(1, y.abs().max().item())
        assert_close(x.double(), y, rtol=0, atol=allowed, msg=lambda text, i=i: f"{i}: {text}")


def test_what_a_score_reads_gets_a_gradient_that_nan_at_hidden_pairs_leaves_alone(device):
    attend = user(
        """score = fn(s, at) => s * sqrt(f32(at.query - at.key)) * gain[at.head] +
               table[(at.query - at.key) / 8] * log(f32(at.query - at.key)),
           mask = fn(at) => at.key < at.query and ids[at.batch, at.query] == ids[at.batch, at.key],
           sinks = sinks, scale = 0.1""",
        "gain: f32[h], table: f32[size], sinks: f32[h], ids: i64[b, n],",
    )
    q, k, v = inputs(device, queries=150)
    ids = (torch.arange(150, device=device) // torch.tensor([[70], [33]], device=device)) % 3
    learned = [torch.randn(size, device=device) for size in (4, 19, 4)]

    def plain(q, k, v, gain, table, sinks):
        query, key = positions(q, k)
        far = (query - key).clamp(min=1)
        scores = plain_scores(q, k, scale=0.1) * far.double().sqrt() * gain[:, None, None]
        scores = scores + table[far // 8] * far.double().log()
        is_visible = (key < query) & (ids[:, None, :, None] == ids[:, None, None, :])
        return weigh(scores.masked_fill(~is_visible, -torch.inf), v, sinks)

    def ours(*tensors):
        return attend(*tensors, ids)

    assert_trains_like(ours, plain, q, k, v, *learned)
    torch.use_deterministic_algorithms(True)
    try:
        assert_trains_like(ours, plain, q, k, v, *learned)
        assert_same_bits(*(with_gradients(ours, q, k, v, *learned) for _ in range(2)))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_score_may_hide_keys_by_its_value_and_the_lse_has_a_gradient(device):
    attend = user(
        "lse, score = fn(s, at) => select(s > 1.5 and s < 2, log(s - 1), -inf)",
        "lse: out f32[b, h, m],",
    )
    q, k, v = inputs(device, keys=9)

    def scores(q, k):
        s = plain_scores(q, k)
        return (s - 1).clamp(min=0.1).log().masked_fill((s <= 1.5) | (s >= 2), -torch.inf)

    def plain(q, k, v):
        is_empty = scores(q, k).isneginf().all(3, keepdim=True)
        lse = scores(q, k).masked_fill(is_empty, 0).logsumexp(3, keepdim=True)
        return weigh(scores(q, k), v) + lse.masked_fill(is_empty, 0)

    def ours(q, k, v):
        lse, o = attend(q, k, v)
        assert torch.equal(lse.isneginf(), scores(q, k).isneginf().all(3))
        return o + lse.masked_fill(lse.isneginf(), 0)[..., None]

    assert_trains_like(ours, plain, q, k, v)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_huge_scores_from_a_function_are_as_those_of_the_kernel(device, dtype):
    attend = user("score = fn(s, at) => s + bias[at.query, at.key]", "bias: f32[m, n],")
    q, k, v = inputs(device, dtype)
    bias = torch.zeros(70, 150, device=device)
    bias[:20], bias[20:30, ::2], bias[30] = -1e9, 3e38, -torch.inf
    # Each product of this query overflows, and none is hidden.
    k[..., 0], q[..., 0] = 2.0**100, 0
    q[:, :, 40, 0] = -(2.0**100)
    actual = with_gradients(lambda *qkv: attend(*qkv, bias), q, k, v)
    expected = with_gradients(lambda *qkv: kiln.torch.attention(*qkv, bias=bias), q, k, v)
    assert_close(actual[0][0, 0, 40], v[0, 0].float().mean(0).to(dtype), rtol=0, atol=1e-2)
    for i in (0, 3):
        assert_close(actual[i], expected[i], rtol=0, atol=3e-2 if dtype == torch.bfloat16 else 1e-5)


def test_a_mask_that_reads_hides_its_keys_beside_products_that_overflow(device):
    attend = user("mask = fn(at) => shown[at.key]", "shown: bool[n],")
    q, k, v = inputs(device)
    k[..., 0], q[..., 0] = 2.0**100, -(2.0**100)
    # One tile is cut, and one is full.
    shown = positions(q, k)[1] >= 30
    o, _, _, dv = with_gradients(lambda *qkv: attend(*qkv, shown), q, k, v, d_o=torch.ones_like(q))
    assert_close(o[:, ::2], v[:, :, 30:].mean(2, keepdim=True).expand(-1, -1, 70, -1))
    assert_close(dv, (shown * 140 / 120)[:, None].expand_as(v))


def test_a_derived_kernel_finds_the_lse_that_its_call_leaves_out(device):
    text = KERNEL.format(
        parameters="lse: out f32[b, h, m]?,", options="lse, score = fn(s, at) => 0"
    )
    q, k, v = inputs(device)
    o, *expected = with_gradients(lambda q, k, v: weigh(0 * plain_scores(q, k), v), q, k, v, d_o=q)
    found = {f"grad_{name}": torch.empty_like(x) for name, x in zip("qkv", (q, k, v), strict=True)}
    backward = kiln.parse(f"{text} kernel backward = derivative(user)", "backward")
    backward(q=q, k=k, v=v, o=o, grad_o=q, **found)
    assert_close(list(found.values()), expected)


def test_dropout_and_decoding_are_those_of_the_kernel(device):
    attend = user(
        "mask = fn(at) => at.key % 3 != at.head, dropout = 0.3, seed = seed, decode = true",
        "seed: i64[1],",
    )
    q, k, v = inputs(device, queries=2, keys=600)
    seed, expected = torch.tensor([5], device=device), torch.empty_like(q)
    mask = (positions(q, k)[1] % 3 != torch.arange(4, device=device)[:, None])[None, :, None]
    kiln.kernel("attention")(q, k, v, expected, mask=mask, dropout=0.3, seed=seed, decode=False)
    assert_close(attend(q, k, v, seed), expected)


@pytest.mark.parametrize("sink", [0, 1e4])
def test_sinks_take_a_share_of_the_softmax_and_get_a_gradient(device, sink):
    q, k, v = inputs(device, queries=150, keys=70)
    # The first queries see no key. With a huge sink and bias, the lse cannot hold their sum.
    sinks = torch.tensor([0.5, 2, -1, -torch.inf], device=device) + sink
    bias = torch.full((1, 1, 1, 1), float(sink), device=device)

    def ours(q, k, v, sinks):
        return kiln.torch.attention(q, k, v, causal="bottom_right", bias=bias, sinks=sinks)

    def plain(q, k, v, sinks):
        return weigh(plain_scores(q, k, causal="bottom_right", bias=bias), v, sinks)

    assert_trains_like(ours, plain, q, k, v, sinks, tolerance=1e-3 if sink else 2e-5)


def test_sinks_go_through_the_operator(device):
    q, k, v = inputs(device)
    sinks = torch.randn(3, 4, device=device).bfloat16()

    def loss(sinks):
        return kiln.torch.attention(q, k, v, sinks=sinks).square().sum()

    def plain(sinks):
        return weigh(plain_scores(q, k), v, sinks.float()).square().sum()

    assert_close(*(torch.vmap(torch.func.grad(f))(sinks) for f in (loss, plain)))


@pytest.mark.parametrize(
    ("sinks", "message"),
    [
        (torch.zeros(3), "'sinks'"),
        (torch.zeros(1, 4), r"'sinks' must be \[heads\]"),
        (torch.zeros(4, dtype=torch.int32), "'sinks'"),
    ],
)
def test_wrong_sinks_are_refused(sinks, message):
    with pytest.raises(kiln.ArgumentError, match=message):
        kiln.torch.attention(*inputs("cpu"), sinks=sinks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("mask = fn(at) => at.key - at.query", "'mask' must be bool, but this is i32"),
        ("score = fn(s, at) => at.key > 0", "'score' must be f32, but this is bool"),
        ("mask = fn(at) => at.keys > 0", "no field 'keys'"),
    ],
)
def test_a_wrong_function_is_an_error_at_its_line(options, message):
    with pytest.raises(kiln.CompileError, match=rf"^[^\n]*:6:\d+: error: .*{message}"):
        user(options)
