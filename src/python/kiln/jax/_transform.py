"""A rule as an optax transformation.

Its state is a dict with src/optim/layout.hpp's names. Each value is a scalar, or a tree like the
parameters. An empty entry names the format's version, so that restoring another one fails.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kiln import _core
from kiln._errors import ArgumentError
from kiln.jax import _ffi
from kiln.jax._shards import Arrays, Split, on_shards
from kiln.optim._rule import DTYPES, Program, Rule, float_dtype, mask_value, parsed, require_rule

_VERSION = "kiln_version_1"
_structure: Any = jax.tree.structure


def _program(rule: Rule, *, is_sharded: bool = False) -> Program:
    return rule._program(gives_updates=True, is_sharded=is_sharded, is_stochastic=False)


def _refusal(problem: str) -> ArgumentError:
    return ArgumentError(f"transform: {problem}")


def _members(name: str, tree: Any, like: Any) -> list[Any]:
    """The leaves of `tree`, which must be float arrays laid out as those of `like`."""
    if _structure(tree) != _structure(like):
        raise _refusal(f"'{name}' is a {_structure(tree)}, but must be a {_structure(like)}")
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    for leaf, (path, other) in zip(leaves, jax.tree.leaves_with_path(like), strict=True):
        where = name + jax.tree_util.keystr(path)
        float_dtype("transform", where, leaf.dtype)
        if leaf.shape != jnp.shape(other):
            raise _refusal(f"'{where}' has shape {leaf.shape}, but must have {jnp.shape(other)}")
    return leaves


def _mask_values(mask: Any, tree: Any) -> list[float]:
    """A bool of the mask may stand for a whole subtree."""
    is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
    flags = mask(tree) if is_function else mask
    values = jax.tree.map(functools.partial(mask_value, "transform"), flags)
    try:
        spread = jax.tree.map(lambda x, part: jax.tree.map(lambda _: x, part), values, tree)
    except ValueError as error:
        raise _refusal(f"argument 'mask' does not fit the parameters: {error}") from None
    return list(jax.tree.leaves(spread))


def _step(rule: Rule, numbers: Arrays, arrays: Arrays, split: Split | None) -> Arrays:
    program = _program(rule, is_sharded=split is not None)
    arguments = numbers | arrays | {"update": arrays["g"]}
    if split is not None:
        for index, count in enumerate(program.sums):
            name = f"totals{index + 1}"
            arguments |= {"share": split.shares, name: jax.ShapeDtypeStruct((count,), jnp.float32)}
            own = _ffi.call(program.stages[index], arguments)[name]
            arguments[name] = jax.lax.psum(own, split.axes)
    return _ffi.call(program.stages[-1], arguments)


def _init(program: Program, default_dtype: str | None, params: Any) -> Arrays:
    _members("params", params, params)
    state: Arrays = {_VERSION: ()}
    for name, is_scalar, own_dtype, initial, starts_as_parameter, _ in program.state:
        dtype = DTYPES.get(own_dtype or default_dtype or "")
        start = jnp.array if starts_as_parameter else jnp.zeros_like
        state[name] = (
            jnp.asarray(initial, dtype)
            if is_scalar
            else jax.tree.map(functools.partial(start, dtype=dtype), params)
        )
    return state


def _update(rule: Rule, updates: Any, state: Arrays, params: Any) -> tuple[Any, Arrays]:
    program = _program(rule)
    names = sorted([_VERSION, *(entry.name for entry in program.state)])
    if not isinstance(state, dict) or sorted(state) != names:
        got = sorted(state) if isinstance(state, dict) else f"a {type(state).__name__}"
        raise _refusal(f"this rule's state is a dict of {names}, but got {got}")
    arrays: Arrays = {"g": _members("updates", updates, updates)}
    if not arrays["g"]:
        return updates, state
    for entry in program.state:
        value = state[entry.name]
        arrays[entry.name] = value if entry.is_scalar else _members(entry.name, value, updates)
    results = {entry.name: arrays[entry.name] for entry in program.state} | {"update": arrays["g"]}
    if "p" in program.stages[-1].parameters:
        if params is None:
            raise _refusal("this rule reads the parameters, so pass them to update()")
        arrays["p"] = _members("params", params, updates)

    numbers: Arrays = {}
    for name, kind, setting, value, counter in program.inputs:
        if kind == "schedule":
            arrays[name] = jnp.asarray(value(state[counter]), jnp.float32)
            if arrays[name].ndim != 0:
                raise _refusal(f"the schedule '{setting}' gave shape {arrays[name].shape}")
        elif kind == "mask":
            numbers[name] = _mask_values(value, updates if params is None else params)
        else:
            numbers[name] = value

    work = functools.partial(_step, rule, numbers)
    written = on_shards(work, arrays, results, leader="p" if "p" in arrays else "g")
    tree = _structure(updates)
    trees = {name: tree.unflatten(x) if isinstance(x, list) else x for name, x in written.items()}
    return trees.pop("update"), trees | {_VERSION: ()}


def transform(rule: Rule, *, state_dtype: object = None) -> optax.GradientTransformation:
    """Updates have the gradients' dtypes. State has `state_dtype`, unless its rule names one."""
    require_rule("transform", rule)
    dtype = None if state_dtype is None else float_dtype("transform", "state_dtype", state_dtype)
    jitted = jax.jit(functools.partial(_update, rule))

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> Any:
        return jitted(updates, state, params)

    init = functools.partial(_init, _program(rule), dtype)
    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _swapped(params: Any, z: Any, b1: Any) -> Any:
    arrays = {"p": _members("params", params, z), "z": jax.tree.leaves(z), "beta1": b1}
    stage = parsed(_core.library_text("schedule_free_swap"))
    written = on_shards(
        lambda local, _: _ffi.call(stage, local), arrays, {"p": arrays["p"]}, leader="p"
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
    return _swapped(params, found[0]["schedule_free_z"], found[0]["schedule_free_b1"])
