"""Starts a rule's state, and calls its kernels on the leaves of a model."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kiln import _core
from kiln.jax import _ffi, _leaves, _state
from kiln.jax._leaves import members, pruned, refusal
from kiln.jax._nesting import Part
from kiln.jax._shards import Arrays, Split, on_shards
from kiln.jax._state import VERSION, RuleState
from kiln.optim._rule import DTYPES, Rule, State, Usage, float_dtype

_structure: Any = jax.tree.structure
_Masks = tuple[tuple[str, tuple[float, ...]], ...]


class Setup(NamedTuple):
    """A rule and its options. The usage says whether the kernel gives updates or parameters."""

    rule: Rule
    usage: Usage
    # Kiln's name for it, or empty.
    state_dtype: str
    seed: int

    def usage_for(self, inputs: Iterable[Any], state: Arrays) -> Usage:
        """The dtypes of the arrays decide the arithmetic and the rounding."""
        dtypes = {array.dtype.name for array in jax.tree.leaves(state)}
        is_wide = "float64" in dtypes or any(array.dtype.itemsize == 8 for array in inputs)
        is_narrow = not dtypes.isdisjoint(["bfloat16", "float16"])
        return self.usage._replace(is_wide=is_wide, has_narrow_state=is_narrow)

    def types_of(self, entry: State, weights: list[Any]) -> list[jax.ShapeDtypeStruct | None]:
        """What each parameter keeps of a tensor of state, if anything."""

        def type_of(weight: Any) -> jax.ShapeDtypeStruct | None:
            ours = float_dtype("transform", "params", weight.dtype)
            if not (name := entry.dtype_for(ours, self.state_dtype)):
                return None
            return jax.ShapeDtypeStruct(weight.shape, jax.dtypes.canonicalize_dtype(DTYPES[name]))

        return list(map(type_of, weights))


def _start(entry: State, weight: Any, kept: jax.ShapeDtypeStruct | None) -> Any:
    if kept is None:
        return None
    if kept.shape != weight.shape:
        return jnp.zeros(kept.shape, kept.dtype)
    start = jnp.array if entry.role == "weights" else jnp.zeros_like
    return start(weight, dtype=kept.dtype)


def _summary(array: Any) -> str:
    return "None" if array is None else f"{array.dtype}{list(array.shape)}"


def _kept_members(
    setup: Setup, entry: State, tree: Any, like: Any, weights: list[Any]
) -> list[Any]:
    """An array or None for each leaf of `like`. Plain floats may have any float dtype."""

    def checked(path: Any, leaf: Any, kept: jax.ShapeDtypeStruct | None) -> Any:
        where = entry.name + jax.tree_util.keystr(path)
        leaf = None if leaf is None else jnp.asarray(leaf)
        if leaf is not None and kept is not None and leaf.shape != kept.shape:
            raise refusal(f"'{where}' has shape {leaf.shape}, but must have {kept.shape}")
        is_plain = kept is not None and jnp.issubdtype(kept.dtype, jnp.floating)
        if is_plain and leaf is not None and entry.role != "master":
            leaf = _leaves.as_float(leaf)
            is_half = float_dtype("transform", where, leaf.dtype) == "f16"
            # Squares that 0.1 stored as float16 would round to 0.
            return leaf.astype(jnp.float32) if is_half and entry.role == "squares" else leaf
        if _summary(leaf) != _summary(kept):
            raise refusal(
                f"'{where}' is {_summary(leaf)}, but its parameter needs {_summary(kept)}"
            )
        return leaf

    paths = [path for path, _ in jax.tree.leaves_with_path(like)]
    leaves = _structure(like).flatten_up_to(tree)
    return list(map(checked, paths, leaves, setup.types_of(entry, weights)))


def initial(setup: Setup, params: Any) -> RuleState:
    rule, params = setup.rule, _leaves.numeric(params)
    weights = members("params", params, params)
    state: Arrays = {}
    for entry in rule._program(setup.usage).tensors:
        starts = map(functools.partial(_start, entry), weights, setup.types_of(entry, weights))
        state[entry.name] = _structure(params).unflatten(starts)
    for entry in rule._program(setup.usage_for(weights, state)).state:
        if entry.shape == "scalar":
            state[entry.name] = jnp.asarray(entry.initial, DTYPES[entry.dtype])
    return RuleState(Part.of(_core.nesting(rule._node)), state | {VERSION: ()})


def _checked(setup: Setup, state: Any, params: Any) -> Arrays | None:
    """Kiln's form of `state`, or None for the empty one that a rule without state may be given."""
    entries = setup.rule._program(setup.usage._replace(has_narrow_state=True)).state
    is_empty = not jax.tree.leaves(state)
    if is_empty and all(entry.role == "report" for entry in entries):
        return None
    names = {VERSION, *(entry.name for entry in entries if entry.role != "noise_count")}
    if not _state.is_ours(state) or not names <= state.keys():
        return _state.loaded("transform", initial(setup, params), state)
    if state.keys() - names - {entry.name for entry in entries}:
        raise refusal(f"this rule's state is a dict of {sorted(names)}, but got {sorted(state)}")
    checked: Arrays = state
    return checked


def _element(usage: Usage) -> Any:
    return jnp.float64 if usage.is_wide else jnp.float32


def _call(rule: Rule, usage: Usage, numbers: Arrays, arrays: Arrays, split: Split | None) -> Arrays:
    program = rule._program(usage._replace(is_sharded=split is not None))
    arguments = numbers | arrays | {"update": arrays["g"]}
    if split is not None:
        for index, count in enumerate(program.sums):
            name = f"totals{index + 1}"
            totals = jax.ShapeDtypeStruct((count,), _element(usage))
            arguments |= {"share": split.shares, name: totals}
            own = _ffi.call(program.stages[index].kernel, arguments)[name]
            arguments[name] = jax.lax.psum(own, split.axes)
    return _ffi.call(program.stages[-1].kernel, arguments)


def _step_arrays(
    setup: Setup, masks: _Masks, gradients: Any, state: Arrays, params: Any
) -> tuple[Any, Arrays]:
    """Every tree has the leaves of `gradients`."""
    rule = setup.rule
    arrays: Arrays = {"g": members("updates", gradients, gradients)}
    if params is not None:
        arrays["p"] = members("params", params, gradients)
    leader = "g" if params is None else "p"
    results: Arrays = {
        entry.name: _kept_members(setup, entry, state[entry.name], gradients, arrays[leader])
        for entry in rule._program(setup.usage).tensors
    }
    usage = setup.usage_for(jax.tree.leaves(arrays), results)
    program = rule._program(usage)
    for entry in program.state:
        if entry.shape == "scalar":
            results[entry.name] = jnp.asarray(state.get(entry.name, 0), DTYPES[entry.dtype])
    arrays |= results

    numbers: Arrays = {"seed": setup.seed, "tensor_id": list(range(len(arrays["g"])))}
    numbers |= {name: list(flags) for name, flags in masks}
    for name, kind, setting, value, counter, *_ in program.inputs:
        if kind == "schedule":
            arrays[name] = jnp.asarray(value(state[counter]), _element(usage))
            if arrays[name].ndim != 0:
                raise refusal(f"the schedule '{setting}' gave shape {arrays[name].shape}")
        elif kind == "deferred":
            arrays[name] = jnp.asarray(value, float)
        elif kind != "mask":
            numbers[name] = value

    work = functools.partial(_call, rule, usage, numbers)
    output = "update" if usage.gives_updates else "p"
    results[output] = arrays["g"]
    written = on_shards(work, arrays, results, leader)
    for name, value in written.items():
        if isinstance(value, list):
            written[name] = _structure(gradients).unflatten(value)
        elif name in state:
            written[name] = value.astype(jnp.result_type(state[name]))
    return written.pop(output), written


class Stepper:
    """Gives the updates or the new parameters, with None for each leaf that has no gradient."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._jitted = jax.jit(functools.partial(_step_arrays, setup), static_argnums=0)

    def __call__(self, updates: Any, given: Any, params: Any) -> tuple[Any, Any]:
        program, gradients = self._setup.rule._program(self._setup.usage), _leaves.numeric(updates)
        reads_params = "p" in program.stages[-1].parameters
        like = updates if params is None else params
        checked = _checked(self._setup, given, like)
        if not jax.tree.leaves(gradients):
            return gradients, given
        if reads_params and params is None:
            raise refusal("this rule reads the parameters, so pass them to update()")
        masks = tuple(
            (x.name, _leaves.mask_values(x.value, like, gradients))
            for x in program.inputs
            if x.kind == "mask"
        )
        state = checked or {}
        trees = {x.name: pruned(x.name, state[x.name], gradients) for x in program.tensors}
        weights = pruned("params", params, gradients) if reads_params else None
        output, written = self._jitted(masks, gradients, {**state, **trees}, weights)
        if checked is None:
            return output, given

        for name in trees:
            written[name] = _leaves.beside(name, _leaves.newer, written[name], state[name])
        entries = state | written
        return output, RuleState(state.nesting, entries) if type(state) is RuleState else entries
