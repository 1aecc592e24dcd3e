"""A rule's state under JAX.

It is a dict with src/optim/layout.hpp's names. Each value is a scalar, or a tree like the
parameters. An empty entry names the format's version, so that restoring another one fails.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from kiln.jax import _leaves
from kiln.jax._shards import Arrays
from kiln.optim._rule import DTYPES, Rule, State, Usage, float_dtype

VERSION = "kiln_version_1"
PLAIN = Usage(gives_updates=True)


class MigratingState(dict[str, Any]):
    """State of which flax also restores 0.1's form, with no count for noise and with float16."""


def _flatten(state: MigratingState) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
    names = tuple(sorted(state))
    return [(jax.tree_util.DictKey(name), state[name]) for name in names], names


jax.tree_util.register_pytree_with_keys(
    MigratingState, _flatten, lambda names, values: MigratingState(zip(names, values, strict=True))
)


@functools.cache
def _tell_flax() -> None:
    with contextlib.suppress(ImportError):
        from flax import serialization

        def widened(fresh: Any, saved: Any) -> Any:
            return saved.astype(fresh.dtype) if saved.dtype == jnp.float16 else saved

        def restore(fresh: MigratingState, saved: Arrays) -> MigratingState:
            counts = {name: x for name, x in fresh.items() if name.endswith("_count")}
            state = serialization.from_state_dict(dict(fresh), counts | saved)
            return MigratingState(jax.tree.map(widened, dict(fresh), state))

        serialization.register_serialization_state(  # type: ignore[no-untyped-call]
            MigratingState, lambda state: serialization.to_state_dict(dict(state)), restore
        )


def usage_for(inputs: Iterable[Any], state: Iterable[Any]) -> Usage:
    """The dtypes of the arrays decide the arithmetic and the rounding."""
    sizes = {array.dtype.itemsize for array in state}
    is_wide = 8 in sizes or any(array.dtype.itemsize == 8 for array in inputs)
    return PLAIN._replace(is_wide=is_wide, has_narrow_state=2 in sizes)


def _start(entry: State, option: str, parameter: Any) -> Any:
    parameter = _leaves.as_float(parameter)
    name = DTYPES[entry.dtype_for(float_dtype("transform", "params", parameter.dtype), option)]
    start = jnp.array if entry.role == "weights" else jnp.zeros_like
    return start(parameter, dtype=jax.dtypes.canonicalize_dtype(name))


def initial(rule: Rule, option: str, params: Any) -> Arrays:
    """`option` is Kiln's name for `state_dtype`, or empty."""
    params = _leaves.numeric(params)
    members = _leaves.members("params", params, params)
    state: Arrays = {
        entry.name: jax.tree.map(functools.partial(_start, entry, option), params)
        for entry in rule._program(PLAIN).tensors
    }
    migrates = bool(state) and any(member.dtype == jnp.float16 for member in members)
    for entry in rule._program(usage_for(members, jax.tree.leaves(state))).state:
        if entry.shape == "scalar":
            state[entry.name] = jnp.asarray(entry.initial, DTYPES[entry.dtype])
            migrates |= entry.role == "noise_count"
    state[VERSION] = ()
    if not migrates:
        return state
    _tell_flax()
    return MigratingState(state)


def checked(rule: Rule, state: Any) -> Arrays:
    """`state`, or a stand-in for the None that a rule without state may be given."""
    entries = rule._program(PLAIN._replace(has_narrow_state=True)).state
    is_empty = not jax.tree.leaves(state)
    if is_empty and all(entry.role == "report" for entry in entries):
        return {entry.name: jnp.zeros((), jnp.float32) for entry in entries}
    names = sorted([VERSION, *(entry.name for entry in entries if entry.role != "noise_count")])
    counts = {entry.name for entry in entries if entry.role == "noise_count"}
    if not isinstance(state, dict) or sorted(state.keys() - counts) != names:
        got = sorted(state) if isinstance(state, dict) else f"a {type(state).__name__}"
        raise _leaves.refusal(f"this rule's state is a dict of {names}, but got {got}")
    return state
