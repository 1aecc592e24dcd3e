"""What release 0.1 saved of composed rules opens whole, and its runs go on."""

from pathlib import Path

import numpy as np
import pytest
import rule_checkpoints as runs
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict

FOLDER = Path(__file__).parents[1] / "compatibility/0.1"
# 0.1 rounded 16-bit state to the nearest, and kept that of f16 weights in f16.
TOLERANCES = [1e-6, 1e-2, 2e-3]


def assert_goes_on(actual, saved):
    for *triple, tolerance in zip(
        actual, saved["later"], saved["weights"], TOLERANCES, strict=True
    ):
        ours, later, start = (np.array(x.tolist()) for x in triple)
        assert np.abs(later - start).max() > 2 * tolerance
        np.testing.assert_allclose(ours, later, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", [*runs.RULES, "noisy nesting"])
def test_a_torch_checkpoint_opens_whole_and_goes_on(name):
    saved = torch.load(FOLDER / "rules.pt", weights_only=True)[name]
    optimizer = runs.torch_start(name, saved["weights"])
    optimizer.load_state_dict(saved["checkpoint"])
    old, new = saved["checkpoint"], optimizer.state_dict()
    pairs = [(old["param_groups"][0], new["param_groups"][0])]
    for theirs, ours in pairs + [(state, new["state"][key]) for key, state in old["state"].items()]:
        for key, value in theirs.items():
            assert (
                value.tolist() == ours[key].tolist()
                if torch.is_tensor(value)
                else value == ours[key]
            )
    assert all(x.dtype != torch.float16 for x in new["state"][2].values())
    assert_goes_on(runs.torch_train(optimizer, runs.AFTER), saved)


def test_a_pickled_optimizer_goes_on():
    optimizer = torch.load(FOLDER / "rule-pickled.pt", weights_only=False)
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert_goes_on(
        runs.torch_train(optimizer, runs.AFTER), torch.load(FOLDER / "rules.pt")["nesting"]
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_goes_on():
    optimizer = runs.torch_start("nesting")
    model, state = runs.distributed_state(optimizer)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=FOLDER / "rule-distributed", planner=planner)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_goes_on(
        runs.torch_train(optimizer, runs.AFTER), torch.load(FOLDER / "rules.pt")["nesting"]
    )


@pytest.mark.parametrize("name", runs.RULES)
def test_flax_restores_a_jax_state_whole_and_it_goes_on(name):
    jax = pytest.importorskip("jax")
    serialization = pytest.importorskip("flax.serialization")
    from kiln.jax import transform

    saved = serialization.msgpack_restore((FOLDER / "rules.msgpack").read_bytes())[name]
    tx = transform(runs.RULES[name])
    fresh = tx.init(saved["weights"])
    state = serialization.from_bytes(fresh, saved["state"])
    assert jax.tree.map(lambda x: x.dtype, state) == jax.tree.map(lambda x: x.dtype, fresh)
    old = serialization.msgpack_restore(saved["state"])
    for key, value in old.items():
        pairs = zip(jax.tree.leaves(value), jax.tree.leaves(state[key]), strict=True)
        assert all(theirs.tolist() == ours.tolist() for theirs, ours in pairs)
    later, after = runs.jax_train(tx, saved["weights"], state, runs.AFTER)
    assert_goes_on(later, saved)
    again = serialization.from_bytes(fresh, serialization.to_bytes(after))
    assert jax.tree.all(jax.tree.map(np.array_equal, again, after))

    # As a pickle gives it.
    plain = serialization.from_state_dict({key: fresh[key] for key in old}, old)
    assert_goes_on(runs.jax_train(tx, saved["weights"], plain, runs.AFTER)[0], saved)
