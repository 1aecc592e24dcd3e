"""multi_transform, ema, the schedule-free aliases, and a group's own settings."""

import pytest
import torch
from helpers import refused
from optax_peer import assert_follows_optax_and_resumes
from training import assert_same, contents, parameters_of, resumed, train, weights

from kiln import optim
from kiln.torch import Optimizer

SHAPES = [(33, 65), (257,), (), (0, 3)]


def three_ways(library):
    clipped = library.chain(library.clip_by_global_norm(2), library.adamw(0.1, weight_decay=0.5))
    rules = {"a": clipped, "b": library.sgd(0.2, 0.9), "frozen": library.set_to_zero()}
    return library.multi_transform(rules, ["a", "b", "frozen", "a"])


def inside_and_around(library):
    inner = library.multi_transform(
        {
            0: library.MultiSteps(library.lion(0.1), 2),
            1: library.adam(library.linear_schedule(0.1, 0, 9)),
        },
        lambda params: [min(p.ndim, 1) for p in params] if isinstance(params, list) else params,
    )
    clipped = library.chain(library.clip_by_global_norm(3), inner, library.clip_by_global_norm(1))
    return library.apply_if_finite(library.MultiSteps(clipped, 2), 1)


RULES = {
    "ema": lambda library: library.chain(library.sgd(0.1), library.ema(0.8)),
    "biased ema": lambda library: library.chain(library.ema(0.8, False), library.sgd(0.1)),
    "schedule_free_sgd": lambda library: library.schedule_free_sgd(0.1, 3, weight_decay=0.5),
    "schedule_free_adamw": lambda library: library.schedule_free_adamw(0.1, 3, 0.8, 0.9, 1e-3, 0.5),
    "three ways": three_ways,
    "inside and around": inside_and_around,
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_follows_optax_and_resumes(name, device):
    assert_follows_optax_and_resumes(RULES[name], SHAPES, device, range(7, 12))


def two_ways(labels=("a", "b", "b"), other=None):
    return optim.multi_transform({"b": other or optim.sgd(0.5, 0.9), "a": optim.adam(0.25)}, labels)


def test_a_parameter_has_only_the_tensors_of_its_own_rule():
    first, second, _ = contents(train(Optimizer(weights(), two_ways()), [0]))
    assert ("adam_mu" in first, "sgd_trace" in first) == (True, False)
    assert ("adam_mu" in second, "sgd_trace" in second) == (False, True)


def test_a_scheduler_scales_every_rule_of_a_partition():
    ours = Optimizer(weights(), two_ways())
    ours.param_groups[0]["lr"] /= 2
    first, *rest = expected = weights()
    theirs = torch.optim.Adam([first], 0.125), torch.optim.SGD(rest, 0.25, 0.9)
    for step in range(3):
        train(ours, [step])
        for p, own in zip(expected, parameters_of(ours), strict=True):
            p.grad = own.grad
        for optimizer in theirs:
            optimizer.step()
    torch.testing.assert_close(parameters_of(ours), expected)


def test_a_rule_that_freezes_everything_needs_no_rate():
    assert_same(parameters_of(train(Optimizer(weights(), optim.set_to_zero()), [0])), weights())


def test_wrong_labels_are_refused_by_name():
    with refused("each of 'param_labels' must be one of ['a', 'b'], but one is"):
        Optimizer(weights(), two_ways(["a", "b", "c"]))
    with refused("argument 'param_labels' must give a list of 3"):
        Optimizer(weights(), two_ways(["a"]))
    with refused("multi_transform: it needs a rule"):
        optim.multi_transform({}, [])
    with refused("a group cannot set 'betas'"):
        Optimizer([{"params": weights(), "betas": (0, 0)}], two_ways(other=optim.lion(1)))
    optimizer = train(Optimizer(weights(), two_ways()), [0])
    with refused("argument 'param_labels' must give a list of 4"):
        optimizer.add_param_group({"params": weights()[:1]})
    with refused("also has 'adam_mu'; another rule saved it"):
        resumed(optimizer, Optimizer, rule=two_ways(["b", "a", "a"]))
    assert_same(
        contents(train(optimizer, [1])), contents(train(Optimizer(weights(), two_ways()), [0, 1]))
    )


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("adafactor", "dtype_momentum", "int8"),
        ("adafactor", "weight_decay_rate", float("nan")),
        ("muon", "adam_b1", 2),
        ("muon", "adam_learning_rate", float("inf")),
        ("schedule_free_adamw", "b2", 1),
        ("schedule_free_adamw", "warmup_steps", 0),
        ("schedule_free_sgd", "weight_decay", float("nan")),
    ],
)
def test_a_rule_that_is_made_of_others_refuses_by_its_own_names(name, argument, value):
    with refused(f"{name}: argument '{argument}' must"):
        getattr(optim, name)(0.1, **{argument: value})


def test_a_group_is_not_added_if_the_function_of_labels_raises():
    optimizer = Optimizer(weights(), two_ways(lambda params: {3: ["a", "b", "b"]}[len(params)]))
    with pytest.raises(KeyError):
        optimizer.add_param_group({"params": weights()})
    assert_same(
        contents(train(optimizer, [0])), contents(train(Optimizer(weights(), two_ways()), [0]))
    )


def test_a_group_that_is_added_later_gets_its_labels():
    rule = two_ways(lambda params: ["a" if p.ndim == 2 else "b" for p in params])
    first, second, third = weights()
    optimizer = train(Optimizer([second], rule), [0])
    optimizer.add_param_group({"params": [first, third]})
    assert ["adam_mu" in state for state in contents(train(optimizer, [1]))] == [False, True, False]


def test_each_group_has_its_own_settings_beside_a_schedule(device):
    def groups():
        first, *rest = weights(device)
        own = {"lr": 0.05, "eps": 0.5, "betas": (0.5, 0.6), "weight_decay": 0}
        return [{"params": [first]} | own, {"params": rest}]

    ours = Optimizer(groups(), optim.adamw(optim.linear_schedule(0.1, 0, 8), weight_decay=0.3))
    theirs = torch.optim.AdamW(groups(), 0.1, weight_decay=0.3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(theirs, lambda step: 1 - step / 8)
    for step in range(5):
        train(ours, [step]), train(theirs, [step]), scheduler.step()
    torch.testing.assert_close(parameters_of(ours), parameters_of(theirs))
    with refused("argument 'eps' must be finite, and 0 or more, but got -1.0"):
        Optimizer([{"params": weights(), "eps": -1}], optim.adam(1))
