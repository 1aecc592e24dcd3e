"""The state of kiln.torch.Optimizer: its precision, and parameters that miss steps."""

import math

import pytest
import torch
from rule_checkpoints import RMSPROP
from training import assert_same, parameters_of, resumed, train, weights

from kiln import optim
from kiln.torch import Optimizer


def run(optimizer, gradients):
    (p,) = parameters_of(optimizer)
    for gradient in gradients:
        p.grad = torch.full_like(p, gradient)
        optimizer.step()
    return optimizer.state[p]


def zeros(dtype, device="cpu", size=4096):
    return [torch.zeros(size, dtype=dtype, device=device, requires_grad=True)]


@pytest.mark.parametrize(
    ("rule", "name", "power", "gain"),
    [
        (optim.adam(0), "adam_nu", 2, 1),
        (optim.lion(0, b2=0.999), "lion_mu", 1, 1),
        (optim.sgd(0, 0.999), "sgd_trace", 1, 1000),
        (optim.custom(RMSPROP, learning_rate=0, decay=0.999), "rmsprop_nu", 2, 1),
    ],
)
def test_a_bf16_average_forgets_as_an_exact_one_does(rule, name, power, gain, device):
    state = run(Optimizer(zeros(torch.bfloat16, device), rule), [1] * 500 + [0.01] * 2500)[name]
    exact = 0.01**power + (1 - 0.999**500 - 0.01**power) * 0.999**2500
    assert state.dtype == torch.bfloat16
    assert state.float().mean().item() == pytest.approx(gain * exact, rel=0.01)


def test_bf16_sums_keep_terms_far_under_their_spacing(device):
    total = optim.MultiSteps(optim.sgd(1), 2000, False, accumulator_dtype=torch.bfloat16)
    state = run(Optimizer(zeros(torch.bfloat16, device), total), [1] * 1000)
    assert state["multi_steps_acc_grads"].float().mean().item() == pytest.approx(1000, rel=0.01)
    average = optim.schedule_free(optim.sgd(1), 1)
    state = run(Optimizer(zeros(torch.bfloat16, device), average), [1] * 1000)
    assert state["schedule_free_z"].float().mean().item() == pytest.approx(-1000, rel=0.01)


def test_weights_round_to_the_nearest_unless_asked():
    p = torch.ones(4096, dtype=torch.bfloat16, requires_grad=True)
    run(Optimizer([p], optim.adam(1e-4)), [1] * 20)
    assert p.unique().tolist() == [1]


def test_f16_parameters_take_adams_own_step(device):
    params = zeros(torch.float16, device)
    run(Optimizer(params, optim.adam(2**-10)), [1e-3] * 1000)
    assert params[0].unique().tolist() == [-1000 * 2**-10]


@pytest.mark.parametrize("count", [2**24, 2**31 - 1])
@pytest.mark.parametrize("is_seeded", [False, True])
def test_noise_stays_fresh_at_any_count(is_seeded, count):
    optimizer = Optimizer(zeros(torch.bfloat16), optim.adam(0), stochastic_rounding=is_seeded)
    run(optimizer, [0])["adam_nu"].fill_(1)
    for name in {"adam_count", "calls"} & optimizer.param_groups[0].keys():
        optimizer.param_groups[0][name].fill_(count)
    nu = run(optimizer, [0] * 500)["adam_nu"].float()
    assert nu.mean().item() == pytest.approx(0.999**500, rel=0.01)
    assert nu.max() < 0.8


def test_the_sum_of_weights_grows_past_the_precision_of_f32(device):
    optimizer = Optimizer(zeros(torch.float32, device, 1), optim.schedule_free(optim.sgd(1), 1))
    run(optimizer, [0])
    shared = optimizer.param_groups[0]
    for name in ("schedule_free_weight_sum", "schedule_free_step_count"):
        shared[name].fill_(2**26)
    run(optimizer, [0] * 1000)
    assert shared["schedule_free_weight_sum"].item() - 2**26 == pytest.approx(1000, abs=24)


def test_a_step_of_0_leaves_f64_weights_as_they_are(device):
    values = [1 + 1e-12, 1e-60, 1e60]
    p = torch.tensor(values, dtype=torch.float64, device=device, requires_grad=True)
    run(Optimizer([p], optim.sgd(0)), [1])
    assert p.tolist() == values


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (optim.MultiSteps(optim.adamw(lambda count: 0.1, weight_decay=0.01), 2), {}),
        (optim.MultiSteps(optim.custom(RMSPROP, learning_rate=0.1, decay=0.999), 2), {"b1": 0.0}),
    ],
    ids=["adamw", "custom"],
)
def test_f64_parameters_get_f64_arithmetic_beside_narrower_ones(rule, options, device):
    def start():
        return weights(device, torch.float64)

    ours = Optimizer([*start(), *weights(device, torch.bfloat16)], rule)
    theirs = torch.optim.AdamW(
        start(), 0.1, (options.get("b1", 0.9), 0.999), 1e-8, 0 if options else 0.01
    )
    for step in range(4):
        for optimizer, calls in ((ours, 2), (theirs, 1)):
            for p in parameters_of(optimizer):
                p.grad = p.detach().sin() / (3 + step)
            for _ in range(calls):
                optimizer.step()
        ours = resumed(ours, Optimizer, rule=rule)
    torch.testing.assert_close(parameters_of(ours)[:3], parameters_of(theirs), rtol=0, atol=1e-13)


def test_a_parameter_that_joins_late_takes_first_steps(device):
    early, late = (torch.zeros(1, device=device, requires_grad=True) for _ in range(2))
    optimizer = Optimizer([early, late], optim.adamw(1e-3))
    for step in range(3020):
        early.grad, late.grad = (
            torch.ones_like(early),
            torch.ones_like(late) if step >= 3000 else None,
        )
        optimizer.step()
    assert late.item() == pytest.approx(-0.020, rel=1e-4)


@pytest.mark.parametrize("calls", [0, 1, 3], ids=["plain", "rounds of 1", "rounds of 3"])
@pytest.mark.parametrize("is_custom", [False, True], ids=["adamw", "custom"])
def test_parameters_that_come_and_go_step_as_in_torch(is_custom, calls, device):
    """One misses calls, one is frozen now and then, one comes late, and one in a new group."""
    rule = optim.adamw(0.1, weight_decay=0.5)
    options = {"weight_decay": 0.5}
    if is_custom:
        rule = optim.custom(RMSPROP, learning_rate=0.1, decay=0.999)
        options = {"weight_decay": 0, "betas": (0.0, 0.999)}
    rule = optim.chain(optim.clip_by_global_norm(2), rule)
    rule = optim.apply_if_finite(optim.MultiSteps(rule, calls) if calls else rule, 99)
    calls = calls or 1
    ours, theirs = (
        [torch.ones(3, device=device, requires_grad=True) for _ in range(5)] for _ in range(2)
    )
    optimizer, original = Optimizer(ours[:4], rule), torch.optim.AdamW(theirs, 0.1, **options)
    for call in range(36):
        if call == 19:
            optimizer.add_param_group({"params": ours[4:]})
        present = [True, call % 7 < 2, call % 11 in (3, 4, 9), call > 15, call > 21]
        ours[2].requires_grad_(present[2])
        for p, peer, is_present in zip(ours, theirs, present, strict=True):
            p.grad = torch.randn_like(p) if is_present else None
            if is_present:
                peer.grad = p.grad / calls + (0 if peer.grad is None else peer.grad)
        optimizer.step()
        if call % 5 == 0:
            ours[0].grad.fill_(math.nan)
            optimizer.step()
        if (call + 1) % calls == 0:
            torch.nn.utils.clip_grad_norm_(theirs, 2)
            original.step()
            original.zero_grad()
        if call == 13:
            optimizer = resumed(optimizer, Optimizer, rule=rule)
            ours[:4] = parameters_of(optimizer)
    torch.testing.assert_close(ours, theirs)


def test_a_parameter_without_a_gradient_stands_still_in_any_nesting():
    inner = optim.MultiSteps(optim.chain(optim.MultiSteps(optim.sgd(1, 0.5), 2), optim.lion(1)), 2)
    rule = optim.schedule_free(optim.chain(inner, optim.clip_by_global_norm(1), optim.adam(1)), 1)
    optimizer = train(Optimizer(weights(), rule), range(8))
    moving, *still = parameters_of(optimizer)
    before = [p.detach().clone() for p in (moving, *still)]
    for p in still:
        p.grad = None
    for _ in range(8):
        optimizer.step()
    assert_same(still, before[1:])
    assert not moving.equal(before[0])
