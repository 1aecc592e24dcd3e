"""`softmax` and `rms_norm` train from torch in each kind of class, against autograd in f64."""

import pytest
import torch

import kiln
from kiln.torch import differentiable

SHAPES = [(515, 7), (9, 1000), (3, 5120), (2, 50257), (2, 200001)]


def assert_trains(ours, theirs, *inputs):
    seed = torch.randn_like(inputs[0])

    def results(function, tensors):
        tensors = [x.clone().requires_grad_() for x in tensors]
        y = function(*tensors)
        return y.detach(), *torch.autograd.grad(y, tensors, seed.to(y))

    expected = results(theirs, [x.double() for x in inputs])
    for got, truth in zip(results(ours, inputs), expected, strict=True):
        errors = (got.double() - truth).norm(dim=-1) / truth.norm(dim=-1)
        assert errors.max() < max(torch.finfo(got.dtype).eps, 1e-5)


def rms_norm(x, weight=1, eps=1e-6):
    return x / (x.square().mean(1, keepdim=True) + eps).sqrt() * weight


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_softmax_trains(device, shape):
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    assert_trains(differentiable(kiln.kernel("softmax")), lambda x: x.softmax(1), x)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rms_norm_trains_with_its_weight(device, shape):
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    weight = torch.randn(shape[1], device=device)
    assert_trains(differentiable(kiln.kernel("rms_norm")), rms_norm, x, weight)


@pytest.mark.parametrize("columns", [100, 200000])
def test_rms_norm_trains_on_rows_whose_squares_overflow_or_underflow(device, columns):
    sizes = 2.0 ** torch.tensor([-100, -60, -50, -45, 0, 43, 50, 64, 100], device=device)
    x = torch.randn(len(sizes), columns, device=device) * sizes[:, None]
    x[:, : columns // 2] /= 16
    ours = differentiable(kiln.kernel("rms_norm"))
    assert_trains(lambda x: ours(x, eps=0), lambda x: rms_norm(x, eps=0), x)


def test_a_width_that_cannot_hold_the_row_is_refused(device):
    x, y = torch.zeros(2, 3, 100, device=device)
    with pytest.raises(kiln.ArgumentError, match="at least the row's 100 elements, but is 64"):
        kiln.kernel("softmax")(x, y, width=64)
