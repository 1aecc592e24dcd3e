"""Oracles for flex_attention: torch's without torch.compile, and the whole matrix in float64."""

import math
import warnings

import torch
from torch.nn.attention import flex_attention as torchs
from torch.testing import assert_close

import kiln.torch

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def inputs(device, queries, keys=None, dtype=torch.float32, batch=2, heads=4, kv_heads=None):
    kv_shape = (batch, kv_heads or heads, queries if keys is None else keys, 16)
    shapes = (batch, heads, queries, 16), kv_shape, kv_shape
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


class IndexingByTensors(torch.overrides.TorchFunctionMode):
    """vmap cannot index by the value of a 0-d tensor, but it can gather."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.__getitem__:
            return function(*args, **(kwargs or {}))
        x, indices = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
        return x[tuple(torch.as_tensor(i, device=x.device)[None] for i in indices)].squeeze(0)


def everywhere(function, shape, device, *scores):
    """A score or mask function at each [batch, head, query, key]."""
    for axis in (3, 2, 1, 0):
        axes = [0] * len(scores) + [0 if axis == other else None for other in range(4)]
        function = torch.vmap(function, tuple(axes))
    with IndexingByTensors():
        return function(*scores, *(torch.arange(size, device=device) for size in shape))


def dense(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """The output and the log-sum-exp, in float64."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if score_mod:
        scores = everywhere(score_mod, scores.shape, q.device, scores).double()
    if mask_mod:
        scores = scores.where(everywhere(mask_mod, scores.shape, q.device), -math.inf)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(is_blind, -math.inf)
    return scores.softmax(-1).masked_fill(is_blind, 0) @ v, lse.squeeze(-1)


def eager(q, k, v, score_mod=None, mask_mod=None):
    shape = *q.shape[:3], k.shape[2]
    mask = mask_mod and torchs.create_block_mask(mask_mod, *shape, q.device)
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        return torchs.flex_attention(q, k, v, score_mod, mask, enable_gqa=True)


def ours(q, k, v, score_mod=None, mask_mod=None, **options):
    shape = *q.shape[:3], k.shape[2]
    mask = mask_mod and kiln.torch.create_block_mask(mask_mod, *shape, q.device)
    return kiln.torch.flex_attention(q, k, v, score_mod, mask, enable_gqa=True, **options)


def assert_near(result, expected, dtype):
    """Within the rounding of `dtype`, as a share of the largest value."""
    expected = expected.detach().double()
    size = max(expected.nan_to_num(0, 0, 0).abs().max().item(), 1) if expected.numel() else 1
    assert_close(result.detach().double(), expected, atol=TOLERANCES[dtype] * size, rtol=0)


def assert_same_with_gradients(result, expected, leaves):
    assert_near(result, expected, leaves[0].dtype)
    weights = torch.randn_like(result)
    got = torch.autograd.grad(result, leaves, weights)
    wanted = torch.autograd.grad(expected, leaves, weights.to(expected.dtype))
    for gradient, reference, leaf in zip(got, wanted, leaves, strict=True):
        assert gradient.dtype == leaf.dtype
        assert_near(gradient, reference, leaves[0].dtype)


def check(q, k, v, score_mod=None, mask_mod=None, captured=(), **options):
    result = ours(q, k, v, score_mod, mask_mod, **options)
    expected, _ = dense(q, k, v, score_mod, mask_mod, **options)
    assert_same_with_gradients(result, expected, [q, k, v, *captured])
