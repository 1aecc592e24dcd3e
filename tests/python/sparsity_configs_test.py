"""The sparsity configs, beside DeepSpeed's own."""

import importlib.metadata
import inspect
import itertools
import random
import runpy
import sys
import types

import numpy as np
import pytest
import torch
from helpers import refused
from plain_attention import plain_attention

from kiln.compat import sparse_attention

DIRECTIONS = ["bidirectional", "unidirectional"]
STARTS, ENDS = [[0], [], [1, 5, 40], [-1, -3, 2]], [None, [3], [2, 9, 44]]
GRIDS = {
    "Dense": [[False, True]],
    "Fixed": [[False, True], [1, 4, 6], [1, 2, 4], DIRECTIONS, [False, True], [1, 2, 3]],
    "Variable": [[True], [0, 4], [[4], [1, 5, 2]], STARTS, ENDS, DIRECTIONS, [False, True]],
    "BigBird": [[False, True], [0, 1, 3], [1, 3, 4], [0, 1, 5], DIRECTIONS],
    "BSLongformer": [[False], [1, 2, 5], STARTS, ENDS, DIRECTIONS],
    "LocalSlidingWindow": [[0, 1, 3, 4, 7], DIRECTIONS],
}


@pytest.fixture(scope="module")
def folder():
    """Only this one is used, which needs just torch. The whole package takes long to import."""
    try:
        package = importlib.metadata.distribution("deepspeed")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("it needs the deepspeed package")
    return package.locate_file("deepspeed/ops/sparse_attention")


def layout_of(config, arguments, blocks):
    random.seed(blocks)
    try:
        return config(3, 16, *arguments).make_layout(16 * blocks)
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize("name", GRIDS)
def test_layouts_and_refusals_are_those_of_deepspeed(name, folder):
    ours = getattr(sparse_attention, f"{name}SparsityConfig")
    theirs = runpy.run_path(folder / "sparsity_config.py")[f"{name}SparsityConfig"]
    compared = 0
    for arguments in [(), *itertools.product(*GRIDS[name])]:
        for blocks in (3, 12, 17):
            actual, expected = (layout_of(config, arguments, blocks) for config in (ours, theirs))
            if not isinstance(expected, str):
                torch.testing.assert_close(actual, expected, msg=f"{arguments}, {blocks} blocks")
                compared += 1
            elif "Sample larger than population" not in expected:
                assert isinstance(actual, str), arguments
    assert compared >= 9
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)


def test_unidirectional_big_bird_takes_the_random_blocks_that_a_row_has():
    config = sparse_attention.BigBirdSparsityConfig(1, 16, False, 3, 0, 0, "unidirectional")
    (layout,) = config.make_layout(128)
    assert not layout.triu(1).any()
    assert layout.sum(1).clamp(max=3).tolist() == [1, 2, 3, 3, 3, 3, 3, 3]


def test_sizes_may_be_tensors_and_numpy_integers():
    config = sparse_attention.FixedSparsityConfig(torch.tensor(2), np.int32(16), False, np.int64(4))
    assert config.make_layout(torch.tensor(2048)).sum((1, 2)).tolist() == [4480, 4480]


def test_a_config_that_makes_no_layout_says_why():
    fixed = sparse_attention.FixedSparsityConfig
    with refused("FixedSparsityConfig: the length 33 is no multiple of the block, 16"):
        fixed(2).make_layout(33)
    with refused("FixedSparsityConfig: the number of global blocks must be at least 1, but is 0"):
        fixed(2, num_global_blocks=0)
    with refused("argument 'attention' must be"):
        fixed(2, attention="causal")
    with refused("argument 'block' must be an integer, but got the float 16.0"):
        fixed(2, 16.0)
    with refused("SparsityConfig: it has no layout; use a subclass"):
        sparse_attention.SparsityConfig(2).make_layout(32)


@pytest.mark.usefixtures("installed")
def test_install_offers_the_names_without_importing_deepspeed():
    from deepspeed.ops.sparse_attention import SparseSelfAttention
    from deepspeed.ops.sparse_attention.matmul import MatMul

    assert SparseSelfAttention is sparse_attention.SparseSelfAttention
    assert MatMul is sparse_attention.MatMul
    assert "deepspeed" not in sys.modules


@pytest.mark.usefixtures("installed")
def test_deepspeeds_own_bert_layer_then_runs_on_kiln(folder, tmp_path, monkeypatch):
    (tmp_path / "deepspeed/ops").mkdir(parents=True)
    for package in ("deepspeed", "deepspeed/ops"):
        (tmp_path / package / "__init__.py").touch()
    (tmp_path / "deepspeed/ops/sparse_attention").symlink_to(folder)
    monkeypatch.syspath_prepend(tmp_path)
    import deepspeed.ops
    from deepspeed.ops.sparse_attention import BertSparseSelfAttention

    assert deepspeed.ops.sparse_attention.Softmax is sparse_attention.Softmax
    layer = BertSparseSelfAttention(types.SimpleNamespace(hidden_size=256, num_attention_heads=4))
    x = torch.randn(2, 64, 256)
    q, k, v = (
        layer.transpose_for_scores(part(x)) for part in (layer.query, layer.key, layer.value)
    )
    torch.testing.assert_close(layer(x, None), plain_attention(q, k, v).transpose(1, 2).flatten(2))
