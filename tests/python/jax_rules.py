"""Random nestings of rules from Kiln or optax, and short runs of them under JAX."""

import os
import random
import types

import numpy as np
import pytest
from jax_helpers import jax

optax = pytest.importorskip("optax")

SHAPES = [(34, 66), (7,), ()]
PEER = types.SimpleNamespace(**vars(optax), schedule_free=optax.contrib.schedule_free)
SEEDS = range(int(os.environ.get("KILN_NESTING_SEEDS", "10")))


def arrays(seed, dtype=np.float32):
    numbers = np.random.default_rng(seed)
    return [np.asarray(numbers.normal(size=shape)).astype(dtype) for shape in SHAPES]


def stepper(tx, **options):
    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, **options)


def train(tx, params, gradients):
    state, step = tx.init(params), stepper(tx)
    for gradient in gradients:
        params, state = step(params, state, gradient)
    return params, state


def assert_close(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


class Nesting:
    """The same random rule from either library."""

    def __init__(self, library, seed):
        self.library, self.random, self.may_average = library, random.Random(seed), True

    def rate(self):
        return self.random.choice(
            [
                0.05,
                self.library.linear_schedule(0.1, 0.02, 4, 1),
                self.library.warmup_constant_schedule(0.0, 0.1, 3),
                self.library.cosine_decay_schedule(0.1, 5, 0.1, 2.0),
                self.library.warmup_cosine_decay_schedule(0.01, 0.1, 2, 6, 0.02),
                lambda count: 0.1 / (1 + count),
            ]
        )

    def leaf(self):
        pick, library = self.random.choice, self.library
        decay = {
            "weight_decay": pick([0.1, library.linear_schedule(0.5, 0.0, 5)]),
            "mask": pick([None, [True, False, True], lambda ps: [p.ndim > 1 for p in ps]]),
        }
        adam = {"b1": pick([0.0, 0.8]), "b2": 0.95, "eps_root": pick([0.0, 0.01])}
        nesterov = pick([False, True])
        return pick(
            [
                lambda: library.sgd(self.rate(), pick([None, 0.9]), nesterov),
                lambda: library.adam(self.rate(), **adam, nesterov=nesterov),
                lambda: library.adamw(self.rate(), **adam, **decay, nesterov=nesterov),
                lambda: library.lion(self.rate(), **decay),
            ]
        )()

    def clip(self):
        return self.library.clip_by_global_norm(self.random.choice([0.3, 30.0, 1000.0]))

    def accumulate(self, inner):
        k = self.random.choice([2, 3, lambda step: 1 + step % 2])
        tx = self.library.MultiSteps(inner, k, self.random.random() < 0.7)
        return tx.gradient_transformation() if self.library is PEER else tx

    def rule(self, depth):
        library = self.library
        kind = self.random.choice(["before", "after", "both", "average", "accumulate", "check"])
        if depth == 0:
            return self.leaf()
        if kind == "average" and self.may_average:
            self.may_average = False
            return library.schedule_free(self.rule(depth - 1), self.rate(), 0.8, 1.5)
        inner = self.rule(depth - 1)
        if kind == "accumulate":
            return self.accumulate(inner)
        if kind == "check":
            return library.apply_if_finite(inner, 2)
        if kind == "after":
            return library.chain(inner, self.clip(), library.sgd(0.5, 0.5))
        return library.chain(self.leaf() if kind == "both" else self.clip(), inner)


def whole_chain(library):
    rate = library.warmup_constant_schedule(0, 0.1, 2)
    average = library.schedule_free(library.adamw(rate, b1=0), rate)
    clipped = library.chain(library.clip_by_global_norm(1), average)
    return library.apply_if_finite(library.MultiSteps(clipped, 2), 5)


def resume(step, params, state, gradients):
    for gradient in gradients:
        params, state = step(params, gradient, state)
    return params, state


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()
