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
from kiln.jax._state import holding
from kiln.jax._step import Setup
from kiln.optim._rule import CODES, Rule, Usage, require_rule, state_dtype_name

if TYPE_CHECKING:
    from kiln.jax._optimizer import Optimizer

_structure: Any = jax.tree.structure


def transform(
    rule: Rule,
    *,
    state_dtype: object = None,
    stochastic_rounding: bool = False,
    seed: int = 0,
    master_weights: bool = False,
) -> Optimizer:
    """An optax.GradientTransformation, which also has `step` to update parameters in place.

    State has `state_dtype`, unless its rule names one. With `stochastic_rounding`, 16-bit weights
    round up or down without bias, by noise that `seed` decides. With `master_weights`, each is the
    nearest to a float32 master, which takes the steps.
    """
    from kiln.jax._optimizer import optimizer

    require_rule("transform", rule)
    option = state_dtype_name("transform", state_dtype)
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**64:
        raise refusal(f"argument 'seed' must be an integer in [0, 2^64), but got {describe(seed)}")
    # A kernel that rounds the weights must be the one that writes them.
    usage = Usage(
        gives_updates=not (stochastic_rounding or master_weights),
        rounds_stochastically=bool(stochastic_rounding),
        has_master_weights=bool(master_weights),
        has_coded_state=option in CODES,
    )
    # A dtype that cannot hold the state is refused here, and not by `init`.
    for entry in rule._program(usage).tensors:
        entry.dtype_for("f32", option)
    return optimizer(Setup(rule, usage, option, int(seed)))


@jax.jit
def _swapped(params: Any, z: Any, b1: Any, master: Any) -> Any:
    arrays = {"p": members("params", params, z), "z": jax.tree.leaves(z), "beta1": b1}
    results = {"p": arrays["p"]}
    if master is not None:
        arrays["master"] = results["master"] = _structure(z).flatten_up_to(master)
    swap = kiln.kernel("schedule_free_swap")
    written = on_shards(lambda local, _: _ffi.call(swap, local), arrays, results, leader="p")
    return _structure(params).unflatten(written["p"])


def eval_params(state: Any, params: Any) -> Any:
    found = holding("schedule_free_z", state)
    if len(found) != 1:
        raise ArgumentError(
            "schedule_free_eval_params: argument 'state' must hold the state of one schedule_free "
            f"rule from kiln.optim, but holds {len(found)}"
        )
    z, b1, master = map(found[0].get, ("schedule_free_z", "schedule_free_b1", "master"))
    master = None if master is None else pruned("master", master, z)
    return replaced("params", _swapped(pruned("params", params, z), z, b1, master), params)
