"""The checkpoints that release 0.1 saved of each drop-in."""

import copy
from pathlib import Path

import pytest
import torch
from training import assert_same

import kiln.torch

RELEASED = Path(__file__).parents[1] / "compatibility/0.1"
RUNS = torch.load(RELEASED / "drop_ins.pt", weights_only=True)


def widened(value):
    if isinstance(value, dict):
        return {key: widened(x) for key, x in value.items()}
    return value.float() if getattr(value, "dtype", None) == torch.float16 else value


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_opens_whole_and_its_run_goes_on(name):
    run = copy.deepcopy(RUNS[name])
    weights, saved = run["weights"], run["checkpoint"]
    optimizer = getattr(kiln.torch, name.split()[0])(weights)
    optimizer.load_state_dict(saved)

    loaded = optimizer.state_dict()
    keeps_float16 = name == "Lion float32 float16-state"
    assert_same(loaded["state"], saved["state"] if keeps_float16 else widened(saved["state"]))
    changes = {} if keeps_float16 else {"state_dtype": None}
    assert loaded["param_groups"] == [group | changes for group in saved["param_groups"]]

    for gradients in run["gradients"]:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        optimizer.step()
    # Elsewhere state is kept or rounded more closely than it was, which moves a weight's last bit.
    if "8bit" in name or name.endswith(("float32", "float32 stochastic", "bfloat16 stochastic")):
        assert_same(weights, run["later"])
    else:
        last_bit = torch.finfo(torch.bfloat16 if "bfloat16" in name else torch.float16).eps
        torch.testing.assert_close(weights, run["later"], rtol=last_bit, atol=0.1 * last_bit)


def test_a_pickled_optimizer_steps_on():
    for name, optimizer in torch.load(RELEASED / "pickled_drop_ins.pt", weights_only=False).items():
        (weight,) = optimizer.param_groups[0]["params"]
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        # On a constant gradient each step is `lr`, and schedule-free takes it in `z`.
        moved = optimizer.state[weight].get("z", weight)
        assert moved.tolist() == pytest.approx([0.75] * 4, abs=1e-3), name
        assert not optimizer.step_was_skipped
