"""MatMul and Softmax on DeepSpeed's storage, against dense f64 and within its tests' tolerances."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from helpers import keys_loaded, refused
from plain_attention import assert_same_bits, plain_softmax, with_gradients

import kiln
from kiln.compat.sparse_attention import MatMul, Softmax

# bfloat16 has three bits fewer than float16.
TOLERANCES = {
    torch.float32: {"rtol": 5e-4, "atol": 5e-5},
    torch.float16: {"rtol": 3e-2, "atol": 2e-3},
    torch.bfloat16: {"rtol": 3e-2, "atol": 16e-3},
}
KINDS = [(16, torch.float16), (32, torch.float32), (64, torch.bfloat16), (128, torch.float16)]


def random_layout():
    """Two heads of 3 x 4 blocks, with an empty row and an empty column."""
    layout = torch.randint(2, (2, 3, 4))
    layout[0, 1] = layout[1, :, 2] = 0
    layout[0, 2] = 1
    return layout


def stored(dense, layout, block):
    blocks = dense.unflatten(3, (-1, block)).unflatten(2, (-1, block)).transpose(3, 4)
    return blocks[:, layout.bool()]


def dense_of(x, layout, fill=0.0):
    blocks = x.new_full((x.shape[0], *layout.shape, *x.shape[2:]), fill)
    blocks[:, layout.bool()] = x
    return blocks.transpose(3, 4).flatten(4).flatten(2, 3)


def assert_matches(ours, plain, *tensors):
    actual = with_gradients(ours, *tensors)
    truth = with_gradients(plain, *(x.double() for x in tensors))
    assert {x.dtype for x in actual} == {tensors[0].dtype}
    torch.testing.assert_close([x.double() for x in actual], truth, **TOLERANCES[tensors[0].dtype])


@pytest.mark.parametrize(("block", "dtype"), KINDS)
def test_every_product_and_its_gradients(block, dtype, device):
    layout = random_layout()
    rows, columns = 3 * block, 4 * block
    for mode, *flips in itertools.product(["sdd", "dsd", "dds"], [False, True], [False, True]):
        shapes = {
            "sdd": [(rows, 72), (72, columns)],
            "dsd": [None, (rows if flips[0] else columns, 72)],
            "dds": [(72, columns if flips[1] else rows), None],
        }[mode]
        operands = [
            torch.randn(2, 2, *shape[:: -1 if flip else 1])
            if shape
            else torch.randn(2, layout.sum(), block, block)
            for shape, flip in zip(shapes, flips, strict=True)
        ]

        def plain(*pair, mode=mode, flips=flips):
            a, b = (dense_of(x, layout) if mode[i] == "s" else x for i, x in enumerate(pair, 1))
            c = (a.mT if flips[0] else a) @ (b.mT if flips[1] else b)
            return stored(c, layout, block) if mode == "sdd" else c

        product = MatMul(layout, block, mode, *flips)
        assert_matches(product, plain, *(x.to(device, dtype) for x in operands))


def test_lower_ranks_gain_leading_axes_and_a_layout_may_be_empty(device):
    a, b = torch.randn(2, 64, 64, device=device)
    c = MatMul(np.ones((2, 2), bool), 32, "sdd")(a, b)
    torch.testing.assert_close(c, stored((a @ b)[None, None], torch.ones(1, 2, 2), 32)[0])
    batch = torch.randn(3, 1, 64, 64, device=device)
    torch.testing.assert_close(
        MatMul(torch.ones(2, 2), 32, "dsd")(c, batch), a @ b @ batch, **TOLERANCES[a.dtype]
    )

    nothing = MatMul(torch.zeros(2, 2), 32, "sdd")(batch, batch)
    assert nothing.shape == (3, 0, 32, 32)
    assert not MatMul(torch.zeros(2, 2), 32, "dsd")(nothing, batch).any()


@pytest.mark.parametrize(("block", "dtype"), KINDS)
def test_softmax_and_its_gradients_under_every_mask(block, dtype, device):
    layout = random_layout()
    rows, columns = 3 * block, 4 * block
    x, rpe, padding = (
        torch.randn(shape).to(device, dtype)
        for shape in [(2, layout.sum(), block, block), (1, 2, rows, columns), (2, columns)]
    )
    # Any value but 0 keeps a key, and is not multiplied by.
    keeps = 3 * torch.randint(2, (rows, columns)).to(device, dtype)
    keeps[5] = 0

    def plain(x, rpe, padding):
        scores = 0.4 * dense_of(x, layout, -torch.inf) + rpe + padding[:, None, None]
        return stored(plain_softmax(scores.masked_fill(keeps == 0, -torch.inf)), layout, block)

    softmax = Softmax(layout, block)
    assert_matches(
        lambda x, *added: softmax(x, 0.4, *added, keeps, attn_mask_mode="mul"),
        plain,
        x,
        rpe,
        padding,
    )


def test_softmax_takes_tensors_as_sizes_and_overwrites_nothing(device):
    before = None
    for layout in (random_layout(), random_layout()[1:, :2]):
        x, d_y = torch.randn(2, 2, layout.sum(), 32, 32, device=device)
        padding = torch.randn(2, 128, device=device)
        copies = x.clone(), d_y.clone()
        softmax = Softmax(layout, torch.tensor(32))

        def ours(x, padding, softmax=softmax):
            return softmax(x, np.float64(2), key_padding_mask=padding)

        def plain(x, padding, layout=layout):
            scores = 2 * dense_of(x, layout, -torch.inf) + padding[:, None, None]
            return stored(plain_softmax(scores), layout, 32)

        assert_matches(ours, plain, x, padding)
        with_gradients(ours, x, padding, d_o=d_y)
        assert_same_bits([x, d_y], copies)
        assert before in (None, keys_loaded())
        before = keys_loaded()


def test_the_three_operations_trace_pickle_and_follow_autocast(device):
    layout = random_layout()
    scores, softmax, mix = pickle.loads(
        pickle.dumps(
            [
                MatMul(layout, 16, "sdd", trans_b=True),
                Softmax(layout, 16),
                MatMul(layout, 16, "dsd"),
            ]
        )
    )

    def model(q, k, v):
        with torch.autocast(device, torch.float16):
            return mix(softmax(scores(q, k), 0.125), v)

    q, k, v = (torch.randn(2, 2, length, 64, device=device) for length in (48, 64, 64))
    expected = with_gradients(model, q, k, v)
    assert [x.dtype for x in expected[:2]] == [torch.float16, torch.float32]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_bits(with_gradients(compiled, q, k, v), expected)


def test_what_does_not_fit_the_layout_is_refused():
    layout, x = torch.ones(2, 3, 4), torch.ones(1, 24, 16, 16)
    with refused("argument 'b' must be [batch, 2, 64, any], but has shape [1, 2, 48, 8]"):
        MatMul(layout, 16, "dsd")(x, torch.ones(1, 2, 48, 8))
    with refused("'a' is torch.float32 on cpu, but 'b' is torch.float16 on cpu"):
        MatMul(layout, 16, "dsd")(x, torch.ones(1, 2, 64, 8).half())
    with refused("argument 'mode' must be"):
        MatMul(layout, 16, "ssd")
    with refused("argument 'x' must be [batch, 24, 16, 16], but has shape [1, 23, 16, 16]"):
        Softmax(layout, 16)(x[:, 1:])
    with refused("argument 'rpe' must broadcast to [1, 2, 48, 64], but has shape [1, 24, 16, 16]"):
        Softmax(layout, 16)(x, rpe=x)
    with refused("argument 'attn_mask_mode' must be"):
        Softmax(layout, 16)(x, attn_mask_mode="multiply")
    with refused("argument 'key_padding_mask' is bool, which hides nothing when it is added"):
        Softmax(layout, 16)(x, key_padding_mask=torch.ones(1, 64, dtype=torch.bool))


@pytest.mark.parametrize("mode", ["softmax", "sdd", "dsd", "dds"])
def test_forward_mode_is_refused(mode):
    layout, x = torch.ones(1, 1, 1), torch.ones(1, 1, 16, 16)

    def total(y):
        return (
            Softmax(layout, 16)(y) if mode == "softmax" else MatMul(layout, 16, mode)(y, x)
        ).sum()

    with pytest.raises(kiln.Error, match="no forward-mode derivative"):
        torch.func.jvp(total, (x,), (x,))


@pytest.mark.parametrize("kind", [torch.clone, torch.Tensor.numpy], ids=["tensor", "array"])
def test_an_operation_follows_its_layout(kind, device):
    layout = kind(torch.eye(2))
    product, softmax = MatMul(layout, 16, "sdd"), Softmax(layout, 16)
    a, b = torch.randn(2, 1, 1, 32, 32, device=device)

    def both(a, b):
        return softmax(product(a, b))

    def check(function, live, block=16):
        live = torch.as_tensor(live)[None]
        scores = dense_of(stored(a.double() @ b.double(), live, block), live, -torch.inf)
        truth = stored(plain_softmax(scores), live, block)
        torch.testing.assert_close(function(a, b).double(), truth, **TOLERANCES[a.dtype])

    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    for row in ([1, 0], [0, 1]):
        layout[0, 0], layout[0, 1] = row
        check(compiled, layout)
        check(both, layout)
    layout[1, 0] = 1
    with refused("changed from [2, 1, 32, 32] to [3, 1, 32, 32], and a traced shape cannot follow"):
        compiled(a, b)
    assert softmax.num_blocks == 3
    check(both, layout)
    check(compiled, layout)
    for operation in (product, softmax):
        operation.layout, operation.block = kind(torch.ones(1, 1)), 32
    check(both, [[1]], 32)


def test_bench_leaves_the_time_of_a_call(device):
    layout, x = torch.ones(1, 1), torch.ones(1, 1, 16, 16, device=device)
    for bench in (False, True):
        product, softmax = MatMul(layout, 16, "sdd", bench=bench), Softmax(layout, 16, bench)
        assert softmax(product(x, x)).equal(x / 16)
        assert [isinstance(t, float) for t in (product.time_c, softmax.time_y)] == [bench, bench]
