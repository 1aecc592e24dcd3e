"""Rules with sums for each tensor, row or column: LAMB, Adafactor, and those of users."""

from pathlib import Path

import pytest
import torch
from helpers import refused
from optax_peer import assert_follows_optax, assert_follows_optax_and_resumes, optax, parameters
from training import assert_same, contents, give_gradients, parameters_of, resumed, train

import kiln
from kiln import optim
from kiln.torch import Optimizer

# With a least size of 4, all but the last three are factored, each by another pair of axes.
SHAPES = [(70, 300), (300, 5), (6, 6), (5, 3, 9, 2), (2, 7, 4), (3, 40), (2100,), ()]
MASK = [len(shape) > 1 for shape in SHAPES]


def adafactor(library, **options):
    return library.adafactor(library.linear_schedule(0.1, 0.02, 9), 4, **options)


RULES = {
    "lamb": lambda library: library.lamb(0.1, 0.8, 0.9, weight_decay=0.5, mask=MASK),
    "adafactor": adafactor,
    "adafactor's options": lambda library: adafactor(
        library,
        decay_rate=0.5,
        decay_offset=-3,
        multiply_by_parameter_scale=False,
        clipping_threshold=0.5,
        momentum=0.7,
        weight_decay_rate=0.01,
        eps=0.1,
        weight_decay_mask=MASK,
    ),
    "nesting": lambda library: library.apply_if_finite(
        library.MultiSteps(
            library.chain(
                library.clip_by_global_norm(10),
                library.multi_transform(
                    {True: adafactor(library, clipping_threshold=None), False: library.lamb(0.1)},
                    MASK,
                ),
                library.clip_by_global_norm(1),
            ),
            2,
        ),
        3,
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_follows_optax_and_resumes(name, device):
    assert_follows_optax_and_resumes(RULES[name], SHAPES, device, range(7, 10))


@pytest.mark.parametrize("seed", range(3))
def test_adafactor_keeps_the_state_of_optax_on_random_shapes(seed, device):
    torch.manual_seed(seed)
    shapes = [tuple(torch.randint(1, 12, (rank,)).tolist()) for rank in (1, 2, 2, 3, 3, 4, 5)]
    optimizer, state = assert_follows_optax(adafactor, shapes, device)
    for place, own in enumerate(contents(optimizer)):
        names = ["v"] if "adafactor_v" in own else ["v_row", "v_col"]
        assert len(own) == len(names) + 2
        for name in names:
            expected = torch.tensor(optax.tree.get(state, name)[place].flatten().tolist())
            torch.testing.assert_close(own[f"adafactor_{name}"].flatten(), expected)


@pytest.mark.parametrize("name", ["lamb", "adafactor"])
def test_zeros_and_missing_gradients_harm_nothing(name, device):
    params = parameters(SHAPES, device)
    params[0].detach().zero_()
    optimizer = train(Optimizer(params, RULES[name](optim)), [0])
    before = contents(optimizer)
    for p in params:
        p.grad.zero_()
    params[1].grad = None
    optimizer.step()
    after = contents(optimizer)
    assert after[1].pop(f"{name}_missed_steps") == before[1].pop(f"{name}_missed_steps") + 1
    assert_same(after[1], before[1])
    assert params[0].any()
    assert all(x.isfinite().all() for state in after for x in state.values())


def test_lamb_takes_masters_and_codes(device):
    def moved(dtype, **options):
        params = [
            torch.nn.Parameter(p.detach().to(dtype))
            for p in parameters(SHAPES, device, torch.bfloat16)
        ]
        start = params[0].detach().float().clone()
        optimizer = Optimizer(params, optim.lamb(1e-4), **options)
        return train(optimizer, range(8)).master_weights()[0] - start

    exact = moved(torch.float32)
    coded = moved(torch.bfloat16, master_weights=True, state_dtype=torch.int8)
    assert (coded - exact).norm() < 0.05 * exact.norm()


WHITENED = """
fn row_sum_of_row(gradient: f32) => gradient
fn column_sum_of_column(gradient: f32) => gradient * gradient
fn sum_of_squares(gradient: f32, row: f32, column: f32) {
  let value = (gradient - row) / sqrt(column)
  return value * value
}

fn whitened(gradient: f32, size: i64, row: f32, column: f32, squares: f32,
            learning_rate: f64) -> f32 {
  return f32(-learning_rate) * (gradient - row) / sqrt(column * squares / f32(size))
}"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_rule_of_your_own_takes_sums(dtype, device):
    params = parameters([(70, 300), (2, 5, 3), (9,)], device, dtype)
    optimizer = Optimizer(params, optim.custom(WHITENED, learning_rate=0.5))
    give_gradients(optimizer, 0)
    expected = []
    for p in params:
        g = torch.atleast_2d(p.grad.double())
        value = (g - g.sum(-1, keepdim=True)) / g.square().sum(-2, keepdim=True).sqrt()
        expected.append((p - 0.5 * (value / value.square().mean().sqrt()).view_as(p)).to(dtype))
    optimizer.step()
    torch.testing.assert_close(parameters_of(optimizer), expected)


def test_the_manuals_rule_moves_each_tensor_by_a_share_of_its_norm():
    page = (Path(__file__).parents[2] / "docs/optimizers.md").read_text()
    text = page.split("```kiln")[2].split("```")[0]
    optimizer = train(Optimizer(parameters(SHAPES), optim.custom(text, learning_rate=0.25)), [0])
    for p, start in zip(parameters_of(optimizer), parameters(SHAPES), strict=True):
        torch.testing.assert_close((p - start).norm(), 0.25 * start.norm())


def test_wrong_sums_and_settings_are_refused_by_name():
    text = "fn sum_of_a(b: f32) => b fn sum_of_b(g: f32) => g "
    text += "fn rule(g: f32, a: f32, b: f32) -> f32 { return g }"
    with pytest.raises(kiln.CompileError, match="the terms of 'a' cannot take 'b'"):
        optim.custom(text)
    with refused("adafactor: argument 'clipping_threshold' must be positive, but got 0"):
        optim.adafactor(clipping_threshold=0)
    with refused("lamb: argument 'b2' must lie in [0, 1), but got 1"):
        optim.lamb(1, b2=1)
    saver = train(Optimizer(parameters(SHAPES), adafactor(optim)), [0])
    with refused("also has 'adafactor_v_col'; another rule saved it"):
        resumed(saver, Optimizer, rule=optim.adafactor())
