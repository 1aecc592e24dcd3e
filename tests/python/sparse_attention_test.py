"""Fused block-sparse attention, against dense masked attention in f64."""

import copy
import functools
import pickle

import pytest
import torch
from helpers import keys_loaded, refused
from plain_attention import (
    assert_accurate,
    assert_same_bits,
    assert_trains_accurately,
    inputs,
    plain_attention,
    with_gradients,
)

from kiln.compat import sparse_attention
from kiln.compat.sparse_attention import SparseSelfAttention
from kiln.torch import BlockLayout, attention

# Those of DeepSpeed's tests, for float16.
TOLERANCES = {"rtol": 3e-2, "atol": 2e-3}


def mask_of(layout, block, q, k):
    mask = layout.bool().repeat_interleave(block, -2).repeat_interleave(block, -1)
    if mask.ndim == 3:
        mask = mask.repeat_interleave(q.shape[1] // len(mask), 0)
    return mask[..., : q.shape[2], : k.shape[2]].to(q.device)


def assert_equals_masked(live, block, q, k, v, *bias, mask=True, **options):
    layout, dense = BlockLayout(live, block), mask_of(live, block, q, k) & mask
    mask = None if mask is True else mask
    assert_trains_accurately(
        lambda q, k, v, b=None: attention(
            q, k, v, bias=b, mask=mask, block_layout=layout, **options
        ),
        lambda q, k, v, b=None: plain_attention(q, k, v, bias=b, mask=dense, **options),
        q,
        k,
        v,
        *bias,
    )


def random_layout(heads, block, q, k, density=0.4):
    return torch.rand(heads, -(-q.shape[2] // block), -(-k.shape[2] // block)) < density


def test_every_block_and_layout_shares_one_binary(device):
    q, k, v = inputs(device, queries=300, keys=390, kv_heads=2)
    keys = []
    for block in (16, 32, 64, 128):
        for heads, density in [(1, 0.5), (2, 0.2), (4, 0.3), (4, 0), (1, 1)]:
            assert_equals_masked(random_layout(heads, block, q, k, density), block, q, k, v)
            keys.append(keys_loaded())
    assert keys[0] == keys[-1]


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 128), (torch.float32, 40)])
def test_a_layout_combines_with_causal_bias_and_padding(dtype, dim, device):
    q, k, v = (torch.randn(2, 2, length, dim).to(device, dtype) for length in (150, 200, 200))
    bias = torch.randn(1, 2, 150, 200, device=device)
    padding = torch.arange(200, device=device) < torch.tensor([200, 90]).to(device).view(2, 1, 1, 1)
    for block, corner in [(16, "bottom_right"), (64, "top_left")]:
        live = random_layout(2, block, q, k, 0.6)
        assert_equals_masked(live, block, q, k, v, bias, mask=padding, causal=corner)


def test_a_layout_fits_a_ragged_length_and_no_other(device):
    q, k, v = inputs(device, queries=33, keys=33)
    assert_equals_masked(torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1]]), 16, q, k, v)
    assert_equals_masked(torch.ones(1, 3), 16, q[:, :, :2], k, v)
    q, k, v = inputs(device, queries=32, keys=32)
    with refused("the layout is for 64 queries, in 4 blocks of 16, but there are 32"):
        attention(q, k, v, block_layout=BlockLayout(torch.ones(4, 4), 16))
    with refused("the layout is for 16 keys, in 1 blocks of 16, but there are 32"):
        attention(q, k, v, block_layout=BlockLayout(torch.ones(2, 1), 16))
    with refused("the layout is for 2 heads, but 'q' has 4 and 'k' has 4"):
        attention(q, k, v, block_layout=BlockLayout(torch.ones(2, 2, 2), 16))
    with refused("a layout must hold only 0 and 1, but does not at head 0, row 0, column 1"):
        BlockLayout(torch.tensor([[1, 0.5]]), 16)


def test_a_layout_may_be_a_flipped_array_with_negative_zeros():
    q, k, v = inputs("cpu", queries=32, keys=32)
    live = torch.tensor([[1.0, -0.0], [1.0, 1.0]])
    o = attention(q, k, v, block_layout=BlockLayout(live.numpy()[::-1], 16))
    assert_accurate(o, q, k, v, mask=mask_of(live.flip(0), 16, q, k))


def test_a_layout_traces_pickles_and_outlives_inference_mode(device):
    q, k, v = inputs(device)
    live = random_layout(4, 32, q, k)
    with torch.inference_mode():
        layout = pickle.loads(pickle.dumps(BlockLayout(live.numpy(), torch.tensor(32))))
        assert_accurate(
            attention(q, k, v, block_layout=layout), q, k, v, mask=mask_of(live, 32, q, k)
        )

    def model(q, k, v, layout):
        return attention(q, k, v, block_layout=layout, deterministic=True)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for given in (layout, BlockLayout(~live, 32)):
        results = (
            with_gradients(functools.partial(f, layout=given), q, k, v) for f in (compiled, model)
        )
        assert_same_bits(*results)


def assert_module_matches(module, plain, *tensors):
    actual, truth = (
        with_gradients(module, *tensors),
        with_gradients(plain, *(x.double() for x in tensors)),
    )
    torch.testing.assert_close([x.double() for x in actual], truth, **TOLERANCES)


def plain_with(module, q, k, v, **options):
    mask = mask_of(module.master_layout, module.sparsity_config.block, q, k)
    return plain_attention(q, k, v, mask=mask & options.pop("mask", True), **options)


@pytest.mark.parametrize(
    "name", ["Dense", "Fixed", "Variable", "BigBird", "BSLongformer", "LocalSlidingWindow"]
)
def test_each_module_uses_the_corner_of_its_own_layout(name, device):
    module = SparseSelfAttention(getattr(sparse_attention, f"{name}SparsityConfig")(4)).to(device)
    for length in (320, 150):
        tensors = inputs(device, queries=length, keys=length)
        assert_module_matches(module, functools.partial(plain_with, module), *tensors)


@pytest.mark.parametrize("modes", [("add", "mul"), ("mul", "add")])
def test_the_module_takes_deepspeeds_masks(modes, device):
    module = SparseSelfAttention(sparse_attention.FixedSparsityConfig(4, 32), *modes, 256)
    q, k, v = inputs(device, queries=160, keys=160)
    is_real = torch.arange(160, device=device) < torch.tensor([160, 100]).to(device).view(
        2, 1, 1, 1
    )
    is_behind = torch.ones(160, 160, dtype=torch.bool, device=device).tril()
    masks = [
        keeps.long() if mode == "mul" else (keeps.half() - 1) * 10000
        for keeps, mode in zip((is_real, is_behind), modes, strict=True)
    ]
    assert_module_matches(
        lambda q, k, v, rpe: module(q, k, v, rpe, *masks),
        lambda q, k, v, rpe: plain_with(module, q, k, v, bias=rpe, mask=is_real & is_behind),
        q,
        k,
        v,
        torch.randn(2, 4, 160, 160).to(q),
    )


def test_a_mask_for_each_sequence_is_not_taken_for_one_for_each_head():
    q = torch.randn(4, 4, 32, 64)
    with refused("has shape [4, 32, 32], whose first axis could be the batch or the heads"):
        SparseSelfAttention()(q, q, q, attn_mask=torch.ones(4, 32, 32))


def test_the_module_follows_a_loaded_layout_and_traces(device):
    config = sparse_attention.BigBirdSparsityConfig(4, different_layout_per_head=True)
    module, other = (SparseSelfAttention(config, max_seq_length=160).to(device) for _ in range(2))
    q, k, v = inputs(device, queries=160, keys=160)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(q, k, v), module(q, k, v))
    assert not torch.equal(module(q, k, v), other(q, k, v))

    assert list(other.state_dict()) == ["master_layout"]
    module.load_state_dict(other.state_dict())
    for loaded in (compiled, module, copy.deepcopy(module)):
        assert torch.equal(loaded(q, k, v), other(q, k, v))
    shorter = inputs(device, queries=90, keys=90)
    assert torch.equal(compiled(*shorter), other(*shorter))
    with refused("the length must be from 1 to the 'max_seq_length' of 160, but is 161"):
        module(*inputs(device, queries=161, keys=161))


def test_the_module_takes_the_layout_of_rank_0_once(monkeypatch):
    sources = []

    def broadcast(tensor, src):
        sources.append(src)
        tensor.fill_(1)

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "broadcast", broadcast)
    module = SparseSelfAttention()
    for length in (150, 99):
        q, k, v = inputs("cpu", queries=length, keys=length)
        assert_accurate(module(q, k, v), q, k, v)
    assert sources == [0]


def test_a_module_outlives_a_first_call_under_torch_func(device):
    config = sparse_attention.FixedSparsityConfig(num_heads=2)
    module, fresh = (SparseSelfAttention(config, max_seq_length=64).to(device) for _ in range(2))
    q = torch.randn(1, 2, 64, 16, device=device).half()

    def weighted(weights):
        return (weights * module(q, q, q)).sum()

    assert torch.func.grad(weighted)(q).equal(fresh(q, q, q))
    for kept in (module, copy.deepcopy(module)):
        assert kept(q, q, q).equal(fresh(q, q, q))


def write_in_place(module, live):
    module.master_layout[:] = live


def write_through_data(module, live):
    module.master_layout.data.copy_(live)


def replace_the_data(module, live):
    module.master_layout.data = live


def replace_the_buffer(module, live):
    module.master_layout = live


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_module_follows_every_edit_of_its_layout(is_compiled, device):
    module = SparseSelfAttention(max_seq_length=96).to(device)
    graphs = []

    def backend(graph, example):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example)

    torch._dynamo.reset()
    function = torch.compile(module, backend=backend) if is_compiled else module
    tensors = inputs(device, queries=70, keys=70)
    for edit in (write_in_place, write_through_data, replace_the_data, replace_the_buffer) * 2:
        edit(module, torch.randint(2, (4, 6, 6), device=device))
        for _ in range(2):
            assert_module_matches(function, functools.partial(plain_with, module), *tensors)
    assert len(graphs) == is_compiled


def test_the_module_follows_an_array_that_shares_its_layout_and_a_get_layout_of_its_own():
    class Diagonal(SparseSelfAttention):
        def get_layout(self, L):
            return torch.eye(L // 16)

    module, (q, k, v) = SparseSelfAttention(), inputs("cpu", queries=32, keys=32)
    array = module.master_layout.numpy()
    for seen in (1, 0):
        array[:, 0, 1] = array[:, 1, 0] = seen
        assert_accurate(module(q, k, v), q, k, v, mask=mask_of(module.master_layout, 16, q, k))
    assert torch.equal(Diagonal()(q, k, v), module(q, k, v))


def test_the_module_takes_a_batch_of_layouts_and_a_compiled_transform():
    module, (q, k, v) = SparseSelfAttention(max_seq_length=48), inputs("cpu", torch.float32, 40, 40)
    layouts = torch.randint(2, (2, 4, 3, 3))
    results = torch.vmap(
        lambda live: torch.func.functional_call(module, {"master_layout": live}, (q, k, v))
    )(layouts)
    for o, live in zip(results, layouts, strict=True):
        assert_accurate(o, q, k, v, mask=mask_of(live, 16, q, k))
    gradient = torch.func.grad(lambda q: module(q, k, v).sum())
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(q), gradient(q))


def test_a_layout_that_nobody_wrote_is_not_compared_again(monkeypatch):
    module, tensors = SparseSelfAttention(), inputs("cpu", queries=70, keys=70)
    module(*tensors)
    compared = []
    monkeypatch.setattr(torch, "equal", lambda *pair: compared.append(pair))
    module(*tensors)
    assert not compared


def test_a_layout_that_nobody_wrote_is_not_read_again(gpu):
    module, tensors = SparseSelfAttention().to(gpu), inputs(gpu, queries=70, keys=70)
    expected = module(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = module(*tensors)
    graph.replay()
    assert torch.equal(o, expected)


def test_a_config_whose_step_would_be_ignored_is_refused():
    class Mine(sparse_attention.FixedSparsityConfig):
        def set_global_layout(self, h, layout):
            return layout

    with refused("Mine: the layout is made in one step, so 'set_global_layout' would be ignored"):
        Mine(4).make_layout(64)
