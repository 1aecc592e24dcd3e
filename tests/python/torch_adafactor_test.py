"""kiln.torch.Adafactor beside torch's."""

import math

import pytest
import torch
from helpers import refused
from training import assert_same, contents, give_gradients, parameters_of, resumed, train

from kiln.torch import Adafactor

SHAPES = [(70, 300), (300, 1), (1, 5), (3, 2, 9, 4), (2100,), ()]
OPTIONS = {"lr": 0.6, "beta2_decay": -0.5, "eps": (0.7, 2), "d": 1.1, "weight_decay": 0.1}


def parameters(device="cpu", dtype=torch.float32):
    random = torch.Generator().manual_seed(3)
    return [torch.nn.Parameter(torch.randn(x, generator=random).to(device, dtype)) for x in SHAPES]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.float32, OPTIONS), (torch.float64, {"maximize": True})],
)
def test_it_follows_torch_and_checkpoints_cross_both_ways(dtype, options, device):
    ours, theirs = (
        train(kind(parameters(device, dtype), **options), range(4))
        for kind in (Adafactor, torch.optim.Adafactor)
    )
    torch.testing.assert_close(contents(ours), contents(theirs))
    crossed = resumed(ours, torch.optim.Adafactor), resumed(theirs, Adafactor)
    same = resumed(ours, Adafactor)
    expected = contents(train(ours, [4, 5]))
    assert_same(contents(train(same, [4, 5])), expected)
    for optimizer in crossed:
        torch.testing.assert_close(contents(train(optimizer, [4, 5])), expected)


def test_any_layout_an_empty_tensor_and_a_missing_gradient_are_taken(device):
    def run(kind, empty):
        params = parameters(device)
        params[0].data = params[0].data.T.contiguous().T
        params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
        optimizer = kind([*params, *(torch.zeros(x, device=device) for x in empty)])
        for step in range(3):
            give_gradients(optimizer, step)
            params[step].grad = None
            optimizer.step()
        return params

    torch.testing.assert_close(run(Adafactor, [(0, 4), (3, 0)]), run(torch.optim.Adafactor, []))


def test_masters_follow_a_float32_run(device):
    ours = Adafactor(parameters(device, torch.bfloat16), 1e-4, master_weights=True)
    exact = Adafactor([x.requires_grad_() for x in ours.master_weights()], 1e-4)
    for step in range(4):
        for p, wide in zip(parameters_of(train(ours, [step])), parameters_of(exact), strict=True):
            wide.grad = p.grad.float()
        exact.step()
    assert_same(ours.master_weights(), parameters_of(exact))


def test_a_scaler_skips_and_unscales(device):
    ours, plain = (train(Adafactor(parameters(device), fused=True), [0]) for _ in range(2))
    scaler = torch.amp.GradScaler(device, init_scale=8)
    for factor in (math.inf, 1):
        ours.zero_grad()
        scaler.scale(sum(p.square().sum() for p in parameters_of(ours)) * factor).backward()
        scaler.step(ours), scaler.update()
    for p in parameters_of(plain):
        p.grad = 2 * p.detach()
    plain.step()
    torch.testing.assert_close(contents(ours), contents(plain))


def test_a_step_is_captured(gpu):
    ours, plain = (train(Adafactor(parameters(gpu)), [0]) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours.step()
    for _ in range(3):
        graph.replay(), plain.step()
    assert_same(contents(ours), contents(plain))


def test_wrong_arguments_and_checkpoints_are_refused():
    for name, value in {"d": 0.5, "beta2_decay": 1, "eps": (-1, 0), "lr": -1}.items():
        with refused(f"Adafactor: argument '{name}' must be"):
            Adafactor(parameters(), **{name: value})
    checkpoint = train(Adafactor(parameters()), [0]).state_dict()
    with refused("has ['col_var', 'row_var', 'step'], but must have ['step', 'variance']"):
        Adafactor(parameters()[::-1]).load_state_dict(checkpoint)
