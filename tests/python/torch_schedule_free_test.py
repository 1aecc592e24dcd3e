"""AdamWScheduleFree beside the schedulefree package."""

import pytest
import torch
from helpers import refused
from training import assert_same, contents, parameters_of, resumed, train, weights

from kiln.torch import AdamWScheduleFree

OPTIONS = {"lr": 0.02, "betas": (0.8, 0.95), "weight_decay": 0.1, "warmup_steps": 4, "r": 0.5}
RUNNING = ("k", "weight_sum", "lr_max", "scheduled_lr", "train_mode")


@pytest.fixture
def peer():
    return pytest.importorskip("schedulefree").AdamWScheduleFree


def trained(optimizer, steps):
    optimizer.train()
    return train(optimizer, steps)


@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_it_follows_the_package_in_both_modes(options, peer, device):
    ours, theirs = (kind(weights(device), **options) for kind in (AdamWScheduleFree, peer))
    for steps in (range(6), range(6, 20)):
        for optimizer in (ours, theirs):
            trained(optimizer, steps)
        torch.testing.assert_close(contents(ours), contents(theirs), rtol=1e-6, atol=2e-6)
        for optimizer in (ours, theirs):
            optimizer.eval()
            optimizer.eval()
            optimizer.param_groups[0]["lr"] /= 2
        torch.testing.assert_close(contents(ours), contents(theirs), rtol=1e-6, atol=2e-6)
        for key in RUNNING:
            assert ours.param_groups[0][key] == theirs.param_groups[0][key]


def test_checkpoints_load_in_both_directions(peer, device):
    expected = contents(trained(peer(weights(device), **OPTIONS), range(6)))
    for first, second in ((peer, AdamWScheduleFree), (AdamWScheduleFree, peer)):
        source = trained(first(weights(device), **OPTIONS), range(3))
        source.eval()
        torch.testing.assert_close(
            contents(trained(resumed(source, second), range(3, 6))), expected
        )


def test_a_group_added_while_training_steps_as_in_the_package(peer):
    runs = [trained(kind(weights()[:1]), [0]) for kind in (AdamWScheduleFree, peer)]
    for run in runs:
        run.add_param_group({"params": weights()[1:]})
    torch.testing.assert_close(*(contents(train(run, [1, 2])) for run in runs))


def test_a_model_that_has_left_its_state_on_the_gpu_can_be_evaluated(gpu):
    moved, still = (trained(AdamWScheduleFree(weights(x)), range(3)) for x in (gpu, "cpu"))
    for p in parameters_of(moved):
        p.data = p.data.cpu()
    moved.eval(), still.eval()
    assert_same(contents(moved), contents(still))


def test_a_run_resumes_to_the_bit(device):
    def start():
        options = OPTIONS | {"state_dtype": torch.float32, "stochastic_rounding": True}
        return AdamWScheduleFree(weights(device, torch.bfloat16), **options)

    second = trained(resumed(trained(start(), range(3)), AdamWScheduleFree), range(3, 6))
    assert_same(contents(second), contents(trained(start(), range(6))))
    assert contents(second)[0]["z"].dtype == torch.float32


@pytest.mark.parametrize(
    "options", [{"warmup_steps": 2.5}, {"warmup_steps": -1}, {"weight_decay": -1}]
)
def test_it_takes_the_unusual_values_that_the_package_takes(options, peer):
    runs = (trained(kind(weights(), **options), range(5)) for kind in (AdamWScheduleFree, peer))
    torch.testing.assert_close(*map(contents, runs))


def test_a_wrong_use_is_refused_by_name():
    with refused("it is in eval mode; call its train() before step()"):
        train(AdamWScheduleFree(weights()), [0])
    with refused("argument 'betas[0]' must lie in (0, 1], but got 0"):
        AdamWScheduleFree(weights(), betas=(0, 0.9))
