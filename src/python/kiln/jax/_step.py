"""Starts a rule's state, and calls its kernels on the leaves of a model."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kiln import _core
from kiln.jax import _ffi, _leaves, _state
from kiln.jax._leaves import members, pruned, refusal
from kiln.jax._nesting import Part
from kiln.jax._shards import Arrays, Split, gathered, on_shards
from kiln.jax._state import VERSION, RuleState
from kiln.optim._members import Member
from kiln.optim._rule import DTYPES, Program, Rule, State, Usage, float_dtype

_structure: Any = jax.tree.structure
# For each input that is a mask or labels, its name and each leaf's value.
_Masks = tuple[tuple[str, tuple[Any, ...]], ...]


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
        is_narrow = not dtypes.isdisjoint(["bfloat16", "float16", "int8", "uint8"])
        return self.usage._replace(is_wide=is_wide, has_narrow_state=is_narrow)

    def per_leaf(self, kind: str, params: Any, like: Any) -> _Masks:
        values = _leaves.mask_values if kind == "mask" else _leaves.label_values
        inputs = self.rule._program(self.usage).inputs
        return tuple((x.name, values(x.value, params, like)) for x in inputs if x.kind == kind)

    def lay_out(self, weights: list[Any], labels: _Masks) -> list[Member]:
        program = self.rule._program(self.usage)

        def member(place: int, weight: Any) -> Member:
            dtype = float_dtype("transform", "params", weight.dtype)
            own = {name: values[place] for name, values in labels}
            # The sizes of an export may be symbolic, and most rules need none.
            shape = weight.shape if _needs_sizes(program) else (1,) * weight.ndim
            return program.member(dtype, shape, math.prod(shape), self.state_dtype, own)

        return [member(*pair) for pair in enumerate(weights)]


def _needs_sizes(program: Program) -> bool:
    has_vectors = any(entry.shape == "vector" for entry in program.state)
    return has_vectors or any(x.kind == "extent" for x in program.inputs)


def _type_of(entry: State, weight: Any, member: Member) -> jax.ShapeDtypeStruct | None:
    """What a parameter keeps of a tensor of state, if anything."""
    if entry.name not in member.state:
        return None
    dtype, length = member.state[entry.name]
    shape = weight.shape if length is None else (length,)
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(DTYPES[dtype]))


def _start(entry: State, weight: Any, kept: jax.ShapeDtypeStruct | None) -> Any:
    if kept is None:
        return None
    if entry.shape == "vector":
        return jnp.zeros(kept.shape, kept.dtype)
    start = jnp.array if entry.role == "weights" else jnp.zeros_like
    return start(weight, dtype=kept.dtype)


def _summary(array: Any) -> str:
    return "None" if array is None else f"{array.dtype}{list(array.shape)}"


def _kept_members(
    entry: State, tree: Any, like: Any, weights: list[Any], layouts: list[Member]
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
    return list(
        map(checked, paths, leaves, map(functools.partial(_type_of, entry), weights, layouts))
    )


def initial(setup: Setup, params: Any) -> RuleState:
    rule, given, params = setup.rule, params, _leaves.numeric(params)
    weights = members("params", params, params)
    layouts = setup.lay_out(weights, setup.per_leaf("labels", given, params))
    state: Arrays = {}
    for entry in rule._program(setup.usage).tensors:
        types = map(functools.partial(_type_of, entry), weights, layouts)
        starts = map(functools.partial(_start, entry), weights, types)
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
        for number, count in enumerate(program.sums, 1):
            one = jax.ShapeDtypeStruct((1,), _element(usage))
            sums: Arrays = {
                name: [one] * len(split.shares)
                for name, own in program.partials.items()
                if own == number
            }
            if count:
                sums[f"totals{number}"] = jax.ShapeDtypeStruct((count,), one.dtype)
            written = _ffi.call(
                program.stages[number - 1].kernel, arguments | sums | {"share": split.shares}
            )
            arguments |= jax.lax.psum(written, split.axes)
    return _ffi.call(program.stages[-1].kernel, arguments)


def _step_arrays(
    setup: Setup, masks: _Masks, labels: _Masks, gradients: Any, state: Arrays, params: Any
) -> tuple[Any, Arrays]:
    """Every tree has the leaves of `gradients`."""
    rule = setup.rule
    arrays: Arrays = {"g": members("updates", gradients, gradients)}
    if params is not None:
        arrays["p"] = members("params", params, gradients)
    leader = "g" if params is None else "p"
    layouts = setup.lay_out(arrays[leader], labels)
    results: Arrays = {
        entry.name: _kept_members(entry, state[entry.name], gradients, arrays[leader], layouts)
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
        elif kind in ("extent", "choice"):
            numbers[name] = [member.argument(name) for member in layouts]
        elif kind not in ("mask", "labels"):
            numbers[name] = value

    work = functools.partial(_call, rule, usage, numbers)
    output = "update" if usage.gives_updates else "p"
    results[output] = arrays["g"]
    # A shard knows nothing of where it lies in its rows, its columns or its blocks.
    if _needs_sizes(program):
        written = gathered(work, arrays, results)
    else:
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
        self._jitted = jax.jit(functools.partial(_step_arrays, setup), static_argnums=(0, 1))

    def __call__(self, updates: Any, given: Any, params: Any) -> tuple[Any, Any]:
        program, gradients = self._setup.rule._program(self._setup.usage), _leaves.numeric(updates)
        reads_params = "p" in program.stages[-1].parameters
        like = updates if params is None else params
        checked = _checked(self._setup, given, like)
        if not jax.tree.leaves(gradients):
            return gradients, given
        if reads_params and params is None:
            raise refusal("this rule reads the parameters, so pass them to update()")
        masks, labels = (self._setup.per_leaf(x, like, gradients) for x in ("mask", "labels"))
        state = checked or {}
        trees = {x.name: pruned(x.name, state[x.name], gradients) for x in program.tensors}
        weights = pruned("params", params, gradients) if reads_params else None
        output, written = self._jitted(masks, labels, gradients, {**state, **trees}, weights)
        if checked is None:
            return output, given

        for name in trees:
            written[name] = _leaves.beside(name, _leaves.newer, written[name], state[name])
        entries = state | written
        return output, RuleState(state.nesting, entries) if type(state) is RuleState else entries
