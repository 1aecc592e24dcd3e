"""A rule's state in 8 bits."""

import copy
import math

import pytest
import torch
from rule_checkpoints import RMSPROP
from training import assert_same, contents, parameters_of, resumed, train, weights

import kiln
from kiln import optim
from kiln.torch import Optimizer

CODED = {"state_dtype": torch.int8}
AVERAGE = optim.schedule_free(optim.adamw(0.01, b1=0), 0.01)
RULES = {
    "adamw": optim.adamw(0.01),
    "custom": optim.custom(RMSPROP, learning_rate=0.01, decay=0.9),
    "nesting": optim.MultiSteps(optim.chain(AVERAGE, optim.clip_by_global_norm(0.2)), 2),
    "partition": optim.multi_transform({0: optim.lion(0.01), 1: optim.sgd(0.01, 0.9)}, [1, 0, 1]),
}
ROUND_TRIP = """
import _state_codes
kernel k<S: i8 | u8>(x: f32[*n], noise: i64[*n], codes: inout S[*n],
                     scales: each inout f32[blocks], y: out f32[*n]) {
  each i, block in n by 256 { encode(codes, scales, {i, block}, x[i], u32(noise[i]), S == u8) }
  each i, block in n by 256 { y[i] = decoded(codes[i], scales[block]) }
}"""


def levels(dtype):
    """Of a small float with 4 bits of mantissa, in the order of the codes."""
    codes = torch.arange(128 if dtype == torch.int8 else 256, dtype=torch.float64)
    exponent, mantissa = codes // 16, codes % 16
    return torch.where(exponent == 0, mantissa / 4, (16 + mantissa) * 2**exponent / 8)


def round_trip(values, noise, dtype):
    codes, back = torch.zeros_like(values, dtype=dtype), torch.empty_like(values)
    scales = values.new_zeros(math.ceil(values.numel() / 256))
    kiln.parse(ROUND_TRIP)(
        values, noise.to(values.device).expand(values.shape), codes, scales, back
    )
    return codes.cpu(), scales.cpu(), back.cpu()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_the_codes_are_those_of_a_small_float(dtype, device):
    table = levels(dtype).float()
    values = torch.cat([table, -table]) if dtype == torch.int8 else table
    for scale in (2.0**-90, 1.0, 2.0**100):
        for noise in (0, 2**32 - 1):
            codes, scales, back = round_trip(values.to(device) * scale, torch.tensor(noise), dtype)
            assert_same(codes.view(torch.uint8).long(), torch.arange(256))
            assert_same((scales.item(), back.bfloat16().float()), (scale, values * scale))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_value_takes_either_neighbour_without_bias(dtype, device):
    sizes = torch.logspace(-3, 0, 256) * 1.97
    values = sizes * (torch.randn(256).sign() if dtype == torch.int8 else 1)
    noise = (torch.arange(1024)[:, None] << 22) + (1 << 21)
    _, _, back = round_trip(values.to(device).repeat(1024, 1), noise, dtype)
    torch.testing.assert_close(back.mean(0), values, rtol=1e-3, atol=0)
    assert ((back - values).abs() <= sizes / 16 + 2**-9).all()


def test_only_zero_squares_become_zero_and_a_nan_shows(device):
    values = torch.zeros(3, 256)
    values[0, :2], values[1, 0] = torch.tensor([1, 1e-30]), math.nan
    _, _, back = round_trip(values.to(device), torch.tensor(0), torch.uint8)
    assert_same(back[[0, 2]] > 0, values[[0, 2]] > 0)
    assert back[1].isnan().all()


@pytest.mark.parametrize("name", RULES)
def test_any_rule_follows_its_exact_run_and_resumes(name, device):
    coded, exact = (
        train(Optimizer(weights(device), RULES[name], **x), range(21)) for x in (CODED, {})
    )
    start = weights(device)[0]
    moved, expected = (parameters_of(x)[0] - start for x in (coded, exact))
    assert (moved - expected).norm() < 0.05 * expected.norm()
    state = contents(coded)[0]
    assert [x.element_size() for key, x in state.items() if f"{key}_scales" in state] in (
        [1],
        [1, 1],
    )
    others = resumed(coded, Optimizer, rule=RULES[name]), copy.deepcopy(coded)
    later = contents(train(coded, range(21, 26)))
    for other in others:
        assert_same(contents(train(other, range(21, 26))), later)


def test_wider_state_goes_on_in_8_bits_if_its_checkpoint_says_so():
    exact = train(Optimizer(weights(), RULES["adamw"]), range(3))
    checkpoint = exact.state_dict()
    checkpoint["param_groups"][0] |= CODED
    coded = Optimizer(copy.deepcopy(parameters_of(exact)), RULES["adamw"])
    coded.load_state_dict(checkpoint)
    ours, expected = (contents(train(x, [3]))[0] for x in (coded, exact))
    assert ours["adamw_mu"].dtype == torch.int8
    torch.testing.assert_close(ours["p"], expected["p"], rtol=0, atol=1e-3)


def test_a_slow_square_decays_beside_one_that_holds_the_scale(device):
    p = torch.zeros(16, 256, device=device)
    optimizer, exact = Optimizer([p], RULES["adamw"], **CODED), 0
    p.grad = torch.ones_like(p)
    for step in range(2000):
        if step == 500:
            p.grad[:, 1:] = 0.01
        optimizer.step()
        exact += 0.001 * ((1 if step < 500 else 1e-4) - exact)
    squares = optimizer.state_dict()["state"][0]["adamw_nu"]
    assert squares[:, 1:].float().mean().item() == pytest.approx(exact, rel=0.03)


def test_a_weight_whose_gradient_ends_comes_to_rest(device):
    p = torch.zeros(256, device=device)
    optimizer = Optimizer([p], optim.adamw(1, b2=0.95, weight_decay=0), **CODED)
    p.grad = torch.ones_like(p)
    for step in range(400):
        p.grad[1:] = step < 10
        before = p.clone()
        optimizer.step()
        assert (p - before).abs().max() < 2
    assert_same(p[1:], before[1:])


def test_one_group_is_coded_with_masters_and_the_bits_of_the_cpu(device):
    def run(device):
        first, *rest = weights(device, torch.bfloat16)
        groups = [{"params": [first]} | CODED, {"params": rest}]
        return contents(train(Optimizer(groups, RULES["adamw"], master_weights=True), range(4)))

    states = run(device)
    assert [x["adamw_nu"].dtype for x in states] == [torch.uint8, torch.bfloat16, torch.bfloat16]
    assert_same(states, run("cpu"))
