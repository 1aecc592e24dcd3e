"""What `transform` returns. Only this module imports optax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kiln._errors import ArgumentError
from kiln._master import reader
from kiln.jax import _ffi, _leaves
from kiln.jax._shards import Arrays, on_shards
from kiln.jax._state import holding
from kiln.jax._step import Setup, Stepper, initial


def _no_update(gradient: Any) -> Any:
    """For a leaf that is no number. optax.apply_updates cannot add an integer's float0."""
    is_float0 = getattr(gradient, "dtype", None) == jax.dtypes.float0
    return jnp.zeros(gradient.shape, bool) if is_float0 else gradient


def _difference(new: Any, old: Any) -> Any:
    """Wide enough that optax.apply_updates gets a 16-bit `new` back."""
    if new is None:
        return None
    return new.astype(jnp.promote_types(new.dtype, jnp.float32)) - old


@jax.jit
def _masters(weights: Any, kept: Any) -> Any:
    def read(local: Arrays, _: object) -> Arrays:
        masters = [jax.ShapeDtypeStruct(weight.shape, jnp.float32) for weight in local["p"]]
        return _ffi.call(reader(), local | {"masters": masters})

    arrays = {"p": _leaves.members("params", weights, kept), "master": jax.tree.leaves(kept)}
    written = on_shards(read, arrays, {"masters": arrays["p"]}, leader="p")
    return jax.tree.unflatten(jax.tree.structure(kept), written["masters"])


class _Update:
    def __init__(self, setup: Setup) -> None:
        self.in_place = Stepper(setup._replace(usage=setup.usage._replace(gives_updates=False)))
        self._apart = Stepper(setup) if setup.usage.gives_updates else None

    def __call__(self, updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        if self._apart is not None:
            steps, state = self._apart(updates, state, params)
        else:
            moved, state = self.in_place(updates, state, params)
            steps = _leaves.beside("params", _difference, moved, params)
        return _leaves.beside(
            "updates", lambda step, old: _no_update(old) if step is None else step, steps, updates
        ), state


class Optimizer(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    # JAX rebuilds a named tuple from its fields, so `update` holds all that a step needs.
    __slots__ = ()

    def step(self, params: Any, grads: Any, state: Any) -> tuple[Any, Any]:
        """The new parameters and state. Where `jit` has them donated, they are written in place."""
        moved, state = self.update.in_place(grads, state, params)
        return _leaves.replaced("params", moved, params), state

    def master_weights(self, params: Any, state: Any) -> Any:
        """`params`, with each 16-bit weight's float32 master in its place."""
        found = holding("master", state)
        if len(found) != 1:
            raise ArgumentError(
                "master_weights: argument 'state' must hold the state of one transform with "
                f"master_weights=True, but holds {len(found)}"
            )
        kept = found[0]["master"]
        if not jax.tree.leaves(kept):
            return params
        masters = _masters(_leaves.pruned("params", params, kept), kept)
        return _leaves.beside("params", _leaves.newer, masters, params)


def optimizer(setup: Setup) -> Optimizer:
    return Optimizer(functools.partial(initial, setup), _Update(setup))
