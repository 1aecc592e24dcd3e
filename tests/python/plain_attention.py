"""Attention as the textbook has it, and the measure of accuracy that flash-attention uses."""

import torch


def plain_scores(q, k, *, bias=None, mask=None, causal=None, **options):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    scores = q @ (k * options.get("scale", q.shape[3] ** -0.5)).mT
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    queries, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    behind = queries[:, None] - keys + (0 if causal == "top_left" else len(keys) - len(queries))
    if (slopes := options.get("alibi_slopes")) is not None:
        scores = scores - (slopes[..., None, None] * behind.abs()).to(q.dtype)
    if bias is not None:
        scores = scores + bias.to(q.dtype)
    before, after = options.get("window", (None, None))
    after = 0 if causal else after
    if before is not None:
        scores = scores.masked_fill(behind > before, -torch.inf)
    if after is not None:
        scores = scores.masked_fill(-behind > after, -torch.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores


def plain_softmax(scores):
    """0 for a row with no key, and so is its gradient."""
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)


def plain_attention(q, k, v, *, kept=None, dropout=0, **options):
    """In the dtype of `q`, with kiln.torch.attention's keywords. `causal` names a corner.

    `kept` is True for the weights that dropout leaves.
    """
    weights = plain_softmax(plain_scores(q, k, **options))
    if dropout:
        weights = weights * kept / (1 - dropout)
    return weights @ v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)


def assert_accurate(actual, q, k, v, **options):
    """At most twice as far from the truth as plain attention in the same dtype."""
    truth = plain_attention(q.double(), k.double(), v.double(), **options)
    allowed = 2 * (plain_attention(q, k, v, **options) - truth).abs().max() + 1e-5
    assert (actual.dtype, actual.shape) == (q.dtype, truth.shape)
    assert (actual - truth).abs().max() <= allowed


def with_gradients(function, *tensors, d_o=None):
    """A function's result, and then the gradient of each tensor."""
    tensors = [x.detach().requires_grad_() for x in tensors]
    o = function(*tensors)
    if d_o is None:
        d_o = torch.randn(o.shape, generator=torch.Generator().manual_seed(1)).bfloat16().half()
    return [o.detach(), *torch.autograd.grad(o, tensors, d_o.to(o))]


def assert_trains_accurately(ours, plain, *tensors):
    """The same rule, with flash-attention's factor of 3 for gradients."""
    actual, base = with_gradients(ours, *tensors), with_gradients(plain, *tensors)
    truth = with_gradients(plain, *(x.double() for x in tensors))
    for i, (x, rounded, exact) in enumerate(zip(actual, base, truth, strict=True)):
        assert (x.dtype, x.shape) == (rounded.dtype, rounded.shape)
        allowed = (3 if i else 2) * (rounded - exact).abs().max().item() + 1e-5
        assert (x - exact).abs().max().item() <= allowed, f"gradient {i}" if i else "the result"


def assert_same_bits(actual, expected):
    assert [torch.equal(*pair) for pair in zip(actual, expected, strict=True)] == [True] * len(
        actual
    )


def inputs(device, dtype=torch.float16, queries=37, keys=150, kv_heads=4):
    q = torch.randn(2, 4, queries, 64)
    k, v = torch.randn(2, 2, kv_heads, keys, 64)
    return [x.to(device, dtype) for x in (q, k, v)]
