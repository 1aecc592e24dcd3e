"""Dropout. With q = 0 and v the identity, the output shows which weights were kept."""

import functools

import pytest
import torch
from helpers import keys_loaded
from plain_attention import assert_trains_accurately, inputs, plain_attention
from torch.utils.checkpoint import checkpoint

from kiln.torch import BlockLayout, attention


def kept_weights(device, dropout, queries=200, keys=128, seed=None, **options):
    """As [2, 4, queries, keys], from calls that each show 64 keys."""
    q, k, _ = inputs(device, queries=queries, keys=keys, kv_heads=2)
    identity = torch.eye(keys, -(-keys // 64) * 64).to(k).expand(2, 2, -1, -1)
    parts = []
    for v in identity.split(64, dim=3):
        torch.manual_seed(seed)
        parts.append(attention(q * 0, k, v, dropout=dropout, **options))
    return torch.cat(parts, dim=3)[..., :keys]


def assert_near_rate(events, rate):
    """Within five standard deviations."""
    assert abs(events.double().mean() - rate) < 5 * (rate * (1 - rate) / events.numel()) ** 0.5


@pytest.mark.parametrize("dropout", [0.01, 0.1, 0.5, 0.9])
def test_weights_are_dropped_at_the_rate_and_the_rest_scaled_up(dropout, device):
    weights = kept_weights(device, dropout, queries=1000, seed=1)
    assert_near_rate(weights == 0, dropout)
    scaled = weights[weights != 0] * 128 * (1 - dropout)
    torch.testing.assert_close(scaled, torch.ones_like(scaled), rtol=2e-3, atol=0)


def test_weights_are_dropped_independently(device):
    kept, other = (kept_weights(device, 0.5, seed=seed) != 0 for seed in (1, 2))
    assert_near_rate(kept == other, 0.5)
    for axis, size in enumerate(kept.shape):
        for step in (step for step in (1, 2, 4, 8, 16, 32, 64) if step < size):
            near, far = (kept.narrow(axis, start, size - step) for start in (0, step))
            assert_near_rate(near == far, 0.5)
    square = kept[:, :, :128]
    above = torch.ones(128, 128, dtype=torch.bool, device=device).triu(1)
    assert_near_rate((square == square.mT)[..., above], 0.5)


def test_torchs_seed_decides_and_each_call_draws_anew(device):
    q, k, v = inputs(device)

    def two_calls(dropout):
        torch.manual_seed(3)
        return torch.stack([attention(q, k, v, dropout=dropout) for _ in range(2)])

    first, before = two_calls(0.2), keys_loaded()
    assert torch.equal(two_calls(0.2), first)
    assert not torch.equal(*first)
    assert not torch.equal(two_calls(0.3), first)
    assert keys_loaded() == before


@pytest.mark.parametrize("kind", ["dense", "one query", "sparse"])
def test_backward_replays_the_same_weights(kind, device):
    queries, options, plain_options = 1 if kind == "one query" else 200, {}, {}
    if kind == "sparse":
        live = torch.rand(13, 10) < 0.5
        options["block_layout"] = BlockLayout(live, 16)
        plain_options["mask"] = torch.kron(live, torch.ones(16, 16))[:200, :150].to(device) > 0
    kept = kept_weights(device, 0.3, queries, 150, seed=7, **options) != 0

    def ours(q, k, v):
        torch.manual_seed(7)
        return attention(q, k, v, dropout=0.3, **options)

    plain = functools.partial(plain_attention, kept=kept, dropout=0.3, **plain_options)
    assert_trains_accurately(ours, plain, *inputs(device, queries=queries, kv_heads=2))


def assert_passes_agree(o, v, dv):
    """The output is linear in v, so these sums agree only if both passes kept the same weights."""
    torch.testing.assert_close(o.float().sum(2), (dv.float() * v).sum(2), rtol=0, atol=0.02)


def test_a_captured_step_draws_anew_at_each_replay(gpu):
    q, k, v = (x.requires_grad_() for x in inputs(gpu))

    def step():
        o = attention(q, k, v, dropout=0.3)
        return o.detach(), torch.autograd.grad(o, v, torch.ones_like(o))[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o, dv = step()
    outputs = []
    for _ in range(2):
        graph.replay()
        outputs.append(o.clone())
        assert_passes_agree(o, v, dv)
    assert not torch.equal(*outputs)


def test_a_compiled_checkpoint_replays_each_draw(gpu):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def model(q, k, v):
        return checkpoint(lambda: attention(q, k, v, dropout=0.3), use_reentrant=False)

    q, k, v = (x.requires_grad_() for x in inputs(gpu))
    outputs = [model(q, k, v) for _ in range(2)]
    for o in outputs:
        assert_passes_agree(o, v, torch.autograd.grad(o, v, torch.ones_like(o))[0])
    assert not torch.equal(*outputs)
