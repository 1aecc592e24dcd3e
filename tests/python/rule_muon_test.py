"""kiln.optim.muon beside optax's."""

import pytest
import torch
from helpers import refused
from optax_peer import changes_beside_optax, parameters
from training import assert_same, contents, resumed, train

from kiln import optim
from kiln.torch import Optimizer

SHAPES = [(20, 70), (70, 20), (1, 9), (6, 3, 10), (2, 3, 4, 5), (7,)]


def by_heads(library):
    axes = library.MuonDimensionNumbers
    numbers = [axes(), None, axes(), axes(0, -1), axes(3, (1, 2)), None]
    inner = library.muon(
        0.1,
        [(3.0, -3.2, 1.2), (1.9, -1.3, 0.4)],
        beta=0.8,
        nesterov=False,
        adaptive=True,
        adam_learning_rate=0.01,
        adam_weight_decay=0.5,
        muon_weight_dimension_numbers=numbers,
        consistent_rms=0.2,
    )
    return library.MultiSteps(library.chain(library.clip_by_global_norm(1), inner), 2)


RULES = {"plain": lambda library: library.muon(0.1, weight_decay=0.1), "by heads": by_heads}


def assert_near(actual, expected, share):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() < share * theirs.norm()


@pytest.mark.parametrize("name", RULES)
def test_it_follows_optax_and_resumes(name, device):
    ours, theirs, first, _ = changes_beside_optax(RULES[name], SHAPES, device)
    assert_near(ours, theirs, 2e-4)
    second = resumed(train(first, [6]), Optimizer, rule=RULES[name](optim))
    assert_same(*(contents(train(x, range(7, 10))) for x in (first, second)))


def test_matrices_take_turns_at_the_workspace(device):
    shape, count = ((64, 16384), 3) if device == "cpu" else ((512, 32768), 40)
    inner = optim.chain(optim.clip_by_global_norm(1e9), optim.muon(0.1, ns_steps=1))
    params = [torch.zeros(shape, device=device) for _ in range(count + 1)]
    gradient = torch.randn(shape, device=device)
    for p in params:
        p.grad = gradient
    alone, together = (Optimizer(x, optim.MultiSteps(inner, 2)) for x in (params[:1], params[1:]))
    for _ in range(4):
        alone.step(), together.step()
    assert params[0].any()
    assert_same(params[1:], params[:1] * count)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        together.step()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1.3 * 2**30


def test_with_narrow_state_it_iterates_in_bfloat16(device):
    def rule(library):
        return library.muon(0.1, mu_dtype="bfloat16")

    assert_near(*changes_beside_optax(rule, SHAPES[:2], device)[:2], 0.04)


@pytest.mark.parametrize(
    ("axes", "problem"),
    [
        (((0, 2), 1), "the axes of one kind must be neighbours"),
        ((0, -3), "no axis may come twice"),
        ((0, 3), "it has no such axis"),
        (((), 1), "it needs one of each"),
    ],
)
def test_axes_that_make_no_matrix_are_refused(axes, problem):
    rule = optim.muon(1, muon_weight_dimension_numbers=optim.MuonDimensionNumbers(*axes))
    with refused(problem):
        Optimizer(parameters([(2, 3, 4)]), rule)
    with refused("muon: a parameter of shape [5] has the reduction axes"):
        Optimizer([torch.ones(5)], rule)


def test_wrong_settings_are_refused_by_name():
    for name, value in {"preconditioning": "aol", "ns_coeffs": (1, 2), "ns_steps": 1.5}.items():
        with refused(f"muon: argument '{name}' must be"):
            optim.muon(1, **{name: value})
    with refused("three for each of at most 'ns_steps' steps"):
        optim.muon(1, "dion", 4)
