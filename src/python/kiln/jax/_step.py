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

    def usage_for(self, inputs: Iterable[Any], state: Iterable[Any]) -> Usage:
        """The dtypes of the arrays decide the arithmetic and the rounding."""
        sizes = {array.dtype.itemsize for array in state}
        is_wide = 8 in sizes or any(array.dtype.itemsize == 8 for array in inputs)
        return self.usage._replace(is_wide=is_wide, has_narrow_state=2 in sizes)


def _start(entry: State, option: str, parameter: Any) -> Any:
    parameter = _leaves.as_float(parameter)
    name = DTYPES[entry.dtype_for(float_dtype("transform", "params", parameter.dtype), option)]
    start = jnp.array if entry.role == "weights" else jnp.zeros_like
    return start(parameter, dtype=jax.dtypes.canonicalize_dtype(name))


def initial(setup: Setup, params: Any) -> RuleState:
    rule, params = setup.rule, _leaves.numeric(params)
    weights = members("params", params, params)
    state: Arrays = {
        entry.name: jax.tree.map(functools.partial(_start, entry, setup.state_dtype), params)
        for entry in rule._program(setup.usage).tensors
    }
    for entry in rule._program(setup.usage_for(weights, jax.tree.leaves(state))).state:
        if entry.shape == "scalar":
            state[entry.name] = jnp.asarray(entry.initial, DTYPES[entry.dtype])
    return RuleState(Part.of(_core.nesting(rule._node)), state | {VERSION: ()})


def _checked(setup: Setup, state: Any, params: Any) -> Arrays | None:
    """Kiln's form of `state`, or None for the empty one that a rule without state may be given."""
    entries = setup.rule._program(setup.usage._replace(has_narrow_state=True)).state
    is_empty = not jax.tree.leaves(state)
    if is_empty and all(entry.role == "report" for entry in entries):
        return None
    if not _state.is_ours(state):
        return _state.loaded("transform", initial(setup, params), state)
    names = sorted([VERSION, *(entry.name for entry in entries if entry.role != "noise_count")])
    counts = {entry.name for entry in entries if entry.role == "noise_count"}
    if sorted(state.keys() - counts) != names:
        raise refusal(f"this rule's state is a dict of {names}, but got {sorted(state)}")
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
    results: Arrays = {}
    for entry in rule._program(setup.usage).tensors:
        results[entry.name] = members(entry.name, state[entry.name], gradients)
        if entry.role == "squares":
            # Those that 0.1 stored as float16 would round to 0.
            results[entry.name] = [
                x.astype(jnp.float32) if x.dtype == jnp.float16 else x for x in results[entry.name]
            ]
    if params is not None:
        arrays["p"] = members("params", params, gradients)
    usage = setup.usage_for(jax.tree.leaves(arrays), jax.tree.leaves(results))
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
    written = on_shards(work, arrays, results, leader="p" if "p" in arrays else "g")
    for name, value in written.items():
        if isinstance(value, list):
            written[name] = _structure(gradients).unflatten(value)
        elif name in state:
            written[name] = value.astype(jnp.result_type(state[name]))
    return written.pop(output), written


def _newer(new: Any, old: Any) -> Any:
    return old if new is None else new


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
            written[name] = _leaves.beside(name, _newer, written[name], state[name])
        entries = state | written
        return output, RuleState(state.nesting, entries) if type(state) is RuleState else entries
