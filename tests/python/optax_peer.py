"""The same rule from Kiln under torch and from optax, on the same numbers."""

import copy
import types

import numpy as np
import pytest
import torch
from jax_helpers import jax
from training import assert_same, contents, give_gradients, parameters_of, resumed, train

from kiln import optim
from kiln.torch import Optimizer

optax = pytest.importorskip("optax")


def _multi_steps(*arguments):
    return optax.MultiSteps(*arguments).gradient_transformation()


PEER = types.SimpleNamespace(**vars(optax.contrib) | vars(optax) | {"MultiSteps": _multi_steps})


def parameters(shapes, device="cpu", dtype=torch.float32):
    random = torch.Generator().manual_seed(2)
    return [torch.nn.Parameter(torch.randn(x, generator=random).to(device, dtype)) for x in shapes]


def _arrays(tensors):
    return [x.detach().cpu().numpy().copy() for x in tensors]


def changes_beside_optax(make, shapes, device, steps=6):
    """How far each library has moved the weights, and both states. `make` takes the library."""
    optimizer = Optimizer(parameters(shapes, device), make(optim))
    tx, start = make(PEER), _arrays(parameters_of(optimizer))

    @jax.jit
    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    with jax.default_device(jax.devices("cpu")[0]):
        params, state = start, tx.init(start)
        for number in range(steps):
            give_gradients(optimizer, number)
            params, state = step(params, state, _arrays(p.grad for p in parameters_of(optimizer)))
            optimizer.step()
    ours, theirs = (
        [torch.tensor(np.asarray(x) - y) for x, y in zip(side, start, strict=True)]
        for side in (_arrays(parameters_of(optimizer)), params)
    )
    return ours, theirs, optimizer, state


def assert_follows_optax(make, shapes, device):
    ours, theirs, optimizer, state = changes_beside_optax(make, shapes, device)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=3e-6)
    return optimizer, state


def assert_follows_optax_and_resumes(make, shapes, device, later_steps):
    first, _ = assert_follows_optax(make, shapes, device)
    train(first, [6])
    others = resumed(first, Optimizer, rule=make(optim)), copy.deepcopy(first)
    expected = contents(train(first, later_steps))
    for other in others:
        assert_same(contents(train(other, later_steps)), expected)
