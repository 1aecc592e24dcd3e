"""Running averages in narrow types, float64 parameters and long runs, beside float64 maths."""

import copy
import functools

import pytest
import torch
from helpers import keys_loaded, refused
from training import assert_same, contents, parameters_of, resumed, started, train, weights

import kiln
from kiln.torch import AdamW, AdamW8bit, AdamWScheduleFree, Lion, Lion8bit

SLOW = 0.999


def after_a_drop(step, gradient):
    """Steps on 500 gradients of 1 and 2500 of 0.01. Gives their exact average, and the squares'."""
    mean = square = 0
    for value, count in ((1, 500), (0.01, 2500)):
        value = gradient.fill_(value).flatten()[0].item()
        for _ in range(count):
            step()
            mean = SLOW * mean + (1 - SLOW) * value
            square = SLOW * square + (1 - SLOW) * value**2
    return mean, square


def zeros(device, dtype=torch.bfloat16):
    p = torch.zeros(4096, dtype=dtype, device=device)
    p.grad = torch.zeros_like(p)
    return p


def average(tensor):
    return tensor.double().mean().item()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AdamW, {"betas": (SLOW, SLOW)}),
        (Lion, {"betas": (0.9, SLOW)}),
        (Lion, {"betas": (0.9, SLOW), "state_dtype": torch.float16}),
        (AdamWScheduleFree, {}),
    ],
    ids=["AdamW", "Lion", "Lion in float16", "AdamWScheduleFree"],
)
def test_16_bit_moments_follow_a_slow_decay(kind, options, device):
    p = zeros(device)
    optimizer = started(kind([p], **options))
    exact = dict(zip(("exp_avg", "exp_avg_sq"), after_a_drop(optimizer.step, p.grad), strict=True))
    moments = {name: x for name, x in optimizer.state[p].items() if name in exact}
    assert {x.element_size() for x in moments.values()} == {2}
    for name, moment in moments.items():
        assert average(moment) == pytest.approx(exact[name], rel=0.01)
        # Independent roundings of a fall by 0.1% spread the elements by 11% in these steps.
        assert moment.double().std().item() < 0.12 * exact[name]


@pytest.mark.parametrize(
    ("name", "options", "gain"), [("lion", {"beta2": SLOW}, 1), ("sgd", {"momentum": SLOW}, 1000)]
)
def test_a_kernel_that_counts_no_steps_follows_constant_gradients(name, options, gain, device):
    p, m = zeros(device), zeros(device)
    step = functools.partial(kiln.kernel(name), p=p, g=p.grad, m=m, lr=0, **options)
    mean, _ = after_a_drop(step, p.grad)
    assert average(m) == pytest.approx(gain * mean, rel=0.01)


def test_lions_momentum_reaches_a_constant_gradient(device):
    p = zeros(device)
    p.grad += 1
    optimizer = Lion([p])
    for _ in range(1000):
        optimizer.step()
    assert average(optimizer.state[p]["exp_avg"]) == pytest.approx(1, rel=0.01)


def test_amsgrads_maximum_rises_with_a_slow_average(device):
    p = zeros(device)
    p.grad += 1
    optimizer = AdamW([p], amsgrad=True)
    for _ in range(2000):
        optimizer.step()
    assert average(optimizer.state[p]["max_exp_avg_sq"]) == pytest.approx(1 - SLOW**2000, rel=0.02)


def test_schedule_frees_z_gathers_steps_too_small_for_bfloat16(device):
    p = zeros(device).add_(1)
    p.grad += 1
    optimizer = started(AdamWScheduleFree([p], lr=1e-4))
    for _ in range(1000):
        optimizer.step()
    assert average(optimizer.state[p]["z"]) == pytest.approx(0.9, abs=0.002)


@pytest.mark.parametrize("kind", [AdamW, AdamW8bit, AdamWScheduleFree])
def test_float16_weights_take_steps_of_the_right_size_on_small_gradients(kind, device):
    p = zeros(device, torch.float16)
    p.grad += 1e-3
    optimizer = started(kind([p], lr=1e-3, weight_decay=0))
    for _ in range(2999):
        optimizer.step()
    moved = optimizer.state[p].get("z", p).zero_()
    optimizer.step()
    torch.testing.assert_close(moved, torch.full_like(moved, -1e-3), rtol=0.01, atol=0)


def test_lion_keeps_the_momentum_of_float16s_smallest_gradients(device):
    p = zeros(device, torch.float16)
    p.grad += 2**-24
    optimizer = Lion([p], lr=0.25)
    optimizer.step()
    p.grad.zero_()
    optimizer.step()
    assert_same(p, torch.full_like(p, -0.5))


@pytest.mark.parametrize("kind", [AdamW, AdamWScheduleFree])
def test_a_float16_second_moment_is_refused(kind):
    with refused(f"{kind.__name__}: argument 'state_dtype' cannot be float16"):
        kind(weights(), state_dtype=torch.float16)


def test_the_float16_state_of_torchs_checkpoint_is_widened():
    theirs = train(torch.optim.AdamW(weights(dtype=torch.float16), eps=1e-3), range(2))
    for ours, saved in zip(contents(resumed(theirs, AdamW)), contents(theirs), strict=True):
        assert_same(ours, saved | {name: saved[name].float() for name in ("exp_avg", "exp_avg_sq")})


@pytest.mark.parametrize("kind", [AdamW, Lion, AdamWScheduleFree, AdamW8bit, Lion8bit])
def test_a_default_bfloat16_run_resumes_to_the_bit_and_has_the_bits_of_the_cpu(kind, device):
    def start(device):
        size = {"min_8bit_size": 256} if kind in (AdamW8bit, Lion8bit) else {}
        return started(kind(weights(device, torch.bfloat16), lr=0.01, **size))

    second = train(resumed(train(start(device), range(70)), kind), range(70, 75))
    assert_same(contents(second), contents(train(start("cpu"), range(75))))


@pytest.mark.parametrize("kind", [AdamW, Lion])
def test_float32_weights_in_another_order_of_axes_use_the_same_binary(kind, device):
    rows = weights(device)[0].detach()
    columns = rows.T.contiguous().T
    rows.grad, columns.grad = rows.clone(), columns.clone()
    kind([rows]).step()
    before = keys_loaded()
    kind([columns]).step()
    assert keys_loaded() == before
    assert_same(columns, rows)


@pytest.mark.parametrize(
    ("kind", "package"),
    [(AdamW, "torch.optim"), (Lion, "lion_pytorch"), (AdamWScheduleFree, "schedulefree")],
)
def test_float64_parameters_follow_the_original_in_float64(kind, package, device):
    runs = []
    for make in (kind, getattr(pytest.importorskip(package), kind.__name__)):
        optimizer = started(make(weights(device, torch.float64), lr=0.01, weight_decay=0.1))
        train(optimizer, range(5))
        getattr(optimizer, "eval", lambda: None)()
        runs.append(contents(optimizer))
    torch.testing.assert_close(*runs, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("kind", [AdamW, Lion, AdamWScheduleFree, AdamW8bit, Lion8bit])
def test_a_rate_of_0_leaves_float64_parameters_as_they_are(kind, device):
    p = torch.tensor([1 + 1e-12, 1e-60, 1e60], dtype=torch.float64, device=device)
    before, optimizer = p.clone(), started(kind([{"params": [p], "lr": 0}]))
    train(optimizer, [0])
    getattr(optimizer, "eval", lambda: None)()
    assert_same(p, before)


def at_step(optimizer, count):
    checkpoint = copy.deepcopy(optimizer.state_dict())
    for state in checkpoint["state"].values():
        state["step"] = torch.tensor(count, dtype=torch.float64)
    optimizer.load_state_dict(checkpoint)
    return optimizer


@pytest.mark.parametrize("kind", [AdamW, Lion, AdamW8bit, Lion8bit])
@pytest.mark.parametrize("count", [2**24 - 2, 2**28 + 1, 2**40])
def test_rounding_noise_stays_fresh_in_a_long_run(kind, count, device):
    p = zeros(device).add_(1)
    optimizer = kind([p], lr=1e-3, weight_decay=0, stochastic_rounding=True)
    optimizer.step()
    at_step(optimizer, count).param_groups[0]["weight_decay"] = 0.5
    for _ in range(200):
        optimizer.step()
    assert p.max() < 1
    assert average(p) == pytest.approx((1 - 5e-4) ** 200, abs=2e-3)
    if count < 2**40:
        assert optimizer.state_dict()["state"][0]["step"] == count + 200


def test_the_highest_counter_goes_on(device):
    p, m = zeros(device), zeros(device)
    counter = torch.tensor(torch.finfo().max, device=device)
    seen = set()
    for _ in range(3):
        kiln.kernel("lion")(p, p.grad, m, lr=0, counter=counter)
        seen.add(counter.item())
    assert len(seen) == 3
    assert counter.isfinite()


def test_bias_correction_follows_the_count_past_2_to_the_24(device):
    ours = AdamW(weights(device, torch.float64), betas=(0.9, 1 - 1e-8))
    at_step(train(ours, [0]), 2**24 - 1)
    theirs = resumed(train(ours, range(1, 4)), torch.optim.AdamW)
    assert theirs.state[parameters_of(theirs)[0]]["step"].item() == 2**24 + 2
    again = resumed(train(theirs, range(4, 7)), AdamW)
    # A count that is off by one moves the weights by several times this.
    for run in (train(ours, range(4, 7)), again):
        torch.testing.assert_close(parameters_of(run), parameters_of(theirs), rtol=0, atol=5e-9)
    assert again.state_dict()["state"][0]["step"].item() == 2**24 + 5
