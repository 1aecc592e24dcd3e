"""The variants of the attn-gym package, unedited. A kernel takes a mask and a score together."""

import pytest
import torch
from dense_flex import assert_near, assert_same_with_gradients, dense, eager, inputs, ours

import kiln.torch

masks = pytest.importorskip("attn_gym.masks")
mods = pytest.importorskip("attn_gym.mods")

BATCH, HEADS, LENGTH = 2, 4, 256


def offsets(device):
    return torch.tensor([0, 3, 90, 91, 200, LENGTH], device=device)


def learned(device, *shape):
    return torch.randn(shape, device=device, requires_grad=True)


def pairs(device, end, *more):
    return torch.randint(end, (BATCH, LENGTH, LENGTH, *more), device=device, dtype=torch.int32)


def window_and_alibi(device):
    return masks.generate_sliding_window(70), mods.generate_alibi_bias(HEADS)


def prefix_and_softcap(device):
    return masks.generate_prefix_lm_mask(45), mods.generate_tanh_softcap(2)


def documents_and_sandwich(device):
    mask = masks.generate_doc_mask_mod(masks.causal_mask, offsets(device))
    return mask, mods.generate_sandwich_bias(HEADS, LENGTH, device=device)


def neighbourhood_and_graphormer(device):
    table = learned(device, HEADS, 6)
    score = mods.generate_graphormer_spatial_bias(table, pairs(device, 6))
    return masks.generate_natten(16, 16, 5, 3), score, table


def diffusion_and_activation(device):
    return masks.generate_block_diffusion_mask(128, 8), mods.generate_activation_score_mod()


def dilated_and_latent(device):
    queries, keys = learned(device, BATCH, HEADS, LENGTH, 2), learned(device, BATCH, 1, LENGTH, 2)
    score = mods.generate_mla_rope_score_mod(queries, keys, HEADS, 0.5)
    return masks.generate_dilated_sliding_window(40, 3), score, queries, keys


def flamingo_and_edges(device):
    intervals = torch.tensor([[0, 50], [40, 200], [220, 256], [7, 9]], device=device)
    table = learned(device, HEADS, 2, 5)
    score = mods.generate_graphormer_edge_bias(table, pairs(device, 5, 2), pairs(device, 3))
    return masks.generate_vision_cross_attention_mask_mod(intervals, 64), score, table


@pytest.mark.parametrize(
    "variant",
    [
        window_and_alibi,
        prefix_and_softcap,
        documents_and_sandwich,
        neighbourhood_and_graphormer,
        diffusion_and_activation,
        dilated_and_latent,
        flamingo_and_edges,
    ],
)
def test_a_variant_matches_eager_flex_attention(variant, device):
    mask_mod, score_mod, *captured = variant(device)
    q, k, v = inputs(device, LENGTH, batch=BATCH, heads=HEADS)
    result = ours(q, k, v, score_mod, mask_mod)
    if device == "cpu" or variant is dilated_and_latent:
        # torch has no backward pass on the CPU, or for a captured tensor's rows. So dense attention
        # in float64 gives the gradients.
        with torch.no_grad():
            forward = eager(q.detach(), k.detach(), v.detach(), score_mod, mask_mod)
        assert_near(result, forward, q.dtype)
        expected, _ = dense(q, k, v, score_mod, mask_mod)
    else:
        expected = eager(q, k, v, score_mod, mask_mod)
    assert_same_with_gradients(result, expected, [q, k, v, *captured])


def test_tables_alone_give_video_sparse_attention(device):
    chosen = torch.rand(BATCH, HEADS, 8, 8, device=device).topk(3).indices
    sizes = torch.tensor([32, 20, 32, 32, 1, 32, 31, 32], device=device)
    q, k, v = inputs(device, LENGTH, batch=BATCH, heads=HEADS)
    mask_mod = masks.generate_vsa_mask_mod(chosen, 32, sizes)
    expected, _ = dense(q, k, v, mask_mod=mask_mod)
    tables = masks.create_vsa_block_mask(chosen, 32, 8, sizes)
    result = kiln.torch.flex_attention(q, k, v, block_mask=tables)
    assert_same_with_gradients(result, expected, [q, k, v])
