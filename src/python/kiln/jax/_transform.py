"""A rule as an optax transformation."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

import jax

import kiln
from kiln._errors import ArgumentError
from kiln._frameworks import describe
from kiln.jax import _ffi
from kiln.jax._leaves import members, pruned, refusal, replaced
from kiln.jax._shards import on_shards
from kiln.jax._step import Setup
from kiln.optim._rule import Rule, Usage, float_dtype, require_rule

if TYPE_CHECKING:
    from kiln.jax._optimizer import Optimizer

_structure: Any = jax.tree.structure


def transform(
    rule: Rule, *, state_dtype: object = None, stochastic_rounding: bool = False, seed: int = 0
) -> Optimizer:
    """An optax.GradientTransformation, which also has `step` to update parameters in place.

    State has `state_dtype`, unless its rule names one. With `stochastic_rounding`, 16-bit weights
    round up or down without bias, by noise that `seed` decides.
    """
    from kiln.jax._optimizer import optimizer

    require_rule("transform", rule)
    option = "" if state_dtype is None else float_dtype("transform", "state_dtype", state_dtype)
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**64:
        raise refusal(f"argument 'seed' must be an integer in [0, 2^64), but got {describe(seed)}")
    # A kernel that rounds the weights must be the one that writes them.
    usage = Usage(
        gives_updates=not stochastic_rounding, rounds_stochastically=bool(stochastic_rounding)
    )
    # A dtype that cannot hold the state is refused here, and not by `init`.
    for entry in rule._program(usage).tensors:
        entry.dtype_for("f32", option)
    return optimizer(Setup(rule, usage, option, int(seed)))


@jax.jit
def _swapped(params: Any, z: Any, b1: Any) -> Any:
    arrays = {"p": members("params", params, z), "z": jax.tree.leaves(z), "beta1": b1}
    swap = kiln.kernel("schedule_free_swap")
    written = on_shards(
        lambda local, _: _ffi.call(swap, local), arrays, {"p": arrays["p"]}, leader="p"
    )
    return _structure(params).unflatten(written["p"])


def eval_params(state: Any, params: Any) -> Any:
    def is_ours(node: object) -> bool:
        return isinstance(node, dict) and "schedule_free_z" in node

    found = list(filter(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))
    if len(found) != 1:
        raise ArgumentError(
            "schedule_free_eval_params: argument 'state' must hold the state of one schedule_free "
            f"rule from kiln.optim, but holds {len(found)}"
        )
    z = found[0]["schedule_free_z"]
    averages = _swapped(pruned("params", params, z), z, found[0]["schedule_free_b1"])
    return replaced("params", averages, params)
