"""A rule's state under JAX, and how a saved one is put into it.

It is a dict with src/optim/layout.hpp's names. Each value is a scalar, or a tree like the
parameters. An empty entry names the format's version, so that restoring another one fails.
Those names are also its paths as a pytree, by which orbax stores it, so they never change.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kiln._codes import encoder
from kiln._errors import ArgumentError
from kiln.jax import _ffi
from kiln.jax._nesting import Mismatch, Part, children, from_optax, key_names
from kiln.jax._shards import gathered

VERSION = "kiln_version_1"
_Layout = tuple[Part, tuple[str, ...]]


# Pickles name this class and Part.
class RuleState(dict[str, Any]):
    def __init__(self, nesting: Part, entries: Any) -> None:
        super().__init__(entries)
        self.nesting = nesting
        _tell_flax()

    def __reduce__(self) -> tuple[Any, ...]:
        return RuleState, (self.nesting, dict(self))

    def uses(self) -> Iterator[tuple[str | None, str, str]]:
        """Each entry's rule, its name in optax and its own. A name's first use gives no rule."""
        seen = set()
        for part in self.nesting.walk():
            for field, name in part.names().items():
                if name in self:
                    yield part.id if field in seen else None, field, name
                    seen.add(field)


class _OptaxNames(dict[str, Any]):
    """Shows a state's entries under optax's names, and holds no leaf.

    It stands in for the empty entry while the state is flattened. optax.tree.get searches each dict
    on its way down, and so finds "mu" here. optax.tree.set puts a plain dict in its place, from
    which `_unflatten` takes the new values.
    """

    def __init__(self, state: RuleState | None) -> None:
        self._state = state

    @functools.cached_property
    def _shown(self) -> dict[str, Any]:
        shown: dict[str, Any] = {}
        if self._state is not None:
            for rule, field, name in self._state.uses():
                (shown.setdefault(rule, {}) if rule else shown)[field] = self._state[name]
        return shown

    def __contains__(self, field: object) -> bool:
        return field in self._shown

    def __getitem__(self, field: str) -> Any:
        return self._shown[field]

    def items(self) -> Any:
        return self._shown.items()


def _flatten(state: RuleState) -> tuple[list[Any], _Layout]:
    names = tuple(sorted(state))
    values = [state[name] for name in names]
    # orbax maps the empty entry to objects of its own, which must stay.
    if type(state.get(VERSION)) is tuple and not state[VERSION]:
        values[names.index(VERSION)] = _OptaxNames(state)
    return values, (state.nesting, names)


def _flatten_with_keys(state: RuleState) -> tuple[list[tuple[Any, Any]], _Layout]:
    values, layout = _flatten(state)
    return list(zip(map(jax.tree_util.DictKey, layout[1]), values, strict=True)), layout


def _unflatten(layout: _Layout, values: Iterable[Any]) -> RuleState:
    state = RuleState(layout[0], zip(layout[1], values, strict=True))
    shown = state.get(VERSION)
    if type(shown) is dict and shown:
        for rule, field, name in state.uses():
            state[name] = (shown[rule] if rule else shown)[field]
    if isinstance(shown, dict):
        state[VERSION] = ()
    return state


def _read_layout(text: bytes) -> _Layout:
    nesting, names = json.loads(bytes(text))
    return Part.of(nesting), tuple(names)


jax.tree_util.register_pytree_with_keys(RuleState, _flatten_with_keys, _unflatten, _flatten)
jax.tree_util.register_pytree_with_keys(
    _OptaxNames, lambda _: ((), None), lambda *_: _OptaxNames(None)
)
jax.export.register_pytree_node_serialization(
    RuleState,
    serialized_name="kiln.jax.RuleState",
    serialize_auxdata=lambda layout: json.dumps(layout).encode(),
    deserialize_auxdata=_read_layout,
)
jax.export.register_pytree_node_serialization(
    _OptaxNames,
    serialized_name="kiln.jax.OptaxNames",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)


def _fitted(name: str, fresh: Any, saved: Any, is_own: bool) -> Any:
    """The leaves of `saved`, in the containers of `fresh`."""
    leaves = {key_names(path): leaf for path, leaf in jax.tree.leaves_with_path(saved)}

    def take(path: tuple[Any, ...], like: Any) -> Any:
        where = name + jax.tree_util.keystr(path)
        leaf = leaves.pop(key_names(path), None)
        # optax keeps a placeholder where a parameter has no such state.
        if like is None:
            return None
        if leaf is None:
            raise Mismatch(f"it has no '{where}'")
        leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf, like.dtype)
        if name.endswith(("_v_row", "_v_col")) and leaf.size == like.size:
            leaf = leaf.reshape(like.shape)
        if not is_own and leaf.shape != like.shape:
            raise Mismatch(f"'{where}' has shape {leaf.shape}, but must have {like.shape}")
        if jnp.issubdtype(leaf.dtype, jnp.floating) != jnp.issubdtype(like.dtype, jnp.floating):
            raise Mismatch(f"'{where}' is {leaf.dtype}, but must be {like.dtype}")
        # Kiln's own state is never narrowed. 0.1 kept that of float16 parameters in float16.
        stays = is_own and leaf.dtype.itemsize >= like.dtype.itemsize and leaf.dtype != jnp.float16
        return leaf if stays else leaf.astype(like.dtype)

    tree = jax.tree.map_with_path(take, fresh, is_leaf=lambda node: node is None)
    if leaves:
        raise Mismatch(f"its '{name}' has a leaf at '{'/'.join(min(leaves))}', but no parameter is")
    return tree


def _concrete(leaf: Any) -> Any:
    """A target may have only types, as from jax.eval_shape."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)


def is_ours(saved: Any) -> bool:
    return isinstance(saved, dict) and any(str(x).startswith("kiln_version_") for x in saved)


def holding(name: str, tree: Any) -> list[dict[str, Any]]:
    """The states of rules in `tree` that have that entry."""

    def holds(node: Any) -> bool:
        return is_ours(node) and name in node

    return list(filter(holds, jax.tree.leaves(tree, is_leaf=holds)))


def _entries(fresh: RuleState, saved: Any) -> dict[str, Any]:
    if not is_ours(saved):
        return from_optax(fresh.nesting, saved, fresh)
    if VERSION not in saved:
        version = next(name for name in saved if name.startswith("kiln_version_"))
        raise Mismatch(f"its format is {version}, and this release reads {VERSION}")
    for part in fresh.nesting.walk():
        for name in map(part.names().get, part.needed):
            if name not in saved:
                raise Mismatch(f"it has no '{name}'")
    # Options and schedules may change between runs. Rules may not.
    known = {VERSION, "master", "calls", *fresh}
    for part in fresh.nesting.walk():
        known.update(part.names().values(), [f"{part.id}_count"])
    for name in sorted(x for x in saved if x.removesuffix("_scales") not in known):
        raise Mismatch(f"it also has '{name}'")
    return dict(saved)


@jax.jit
def _encoded(values: Any, codes: Any, scales: Any) -> tuple[Any, Any]:
    """Trees like `codes` and `scales`, which stand for `values`."""
    trees = {"values": values, "codes": codes, "scales": scales}
    arrays = {name: jax.tree.leaves(tree) for name, tree in trees.items()}
    written = gathered(lambda whole, _: _ffi.call(encoder(), whole), arrays, arrays)
    structure: Any = jax.tree.structure(codes)
    return structure.unflatten(written["codes"]), structure.unflatten(written["scales"])


def _take(state: RuleState, name: str, value: Any, saved: Any) -> None:
    """Puts `value`, which is from `saved`, in the place of a fresh entry."""
    scales = f"{name}_scales"
    if not jax.tree.leaves(state.get(scales)) or (is_ours(saved) and scales in saved):
        state[name] = _fitted(name, state[name], value, is_ours(saved))
        return
    exact = jax.tree.map(lambda codes: jax.ShapeDtypeStruct(codes.shape, jnp.float32), state[name])
    fresh = jax.tree.map(_concrete, (state[name], state[scales]))
    state[name], state[scales] = _encoded(_fitted(name, exact, value, is_own=False), *fresh)


def loaded(
    caller: str, fresh: RuleState, saved: Any, read: Callable[[Any, Any], Any] = lambda _, x: x
) -> RuleState:
    """An entry that `saved` need not have stays as it is in `fresh`. `read` rebuilds a tree."""
    state = RuleState(fresh.nesting, fresh)
    try:
        for name, value in _entries(fresh, saved).items():
            if name in fresh and name != VERSION:
                _take(state, name, read(fresh[name], value), saved)
    except Mismatch as mismatch:
        problem = str(mismatch)
    else:
        concrete: RuleState = jax.tree.map(_concrete, state)
        return concrete
    raise ArgumentError(
        f"{caller}: this rule's state is a dict of {sorted(fresh)}, or optax's state of the same "
        f"nesting, but the one given does not fit: {problem}"
    )


def restore(target: Any, saved: Any) -> Any:
    """`target` with the values of `saved`, in which a rule's state may be optax's or Kiln's.

    `target` is a new state from `init`, or any tree that holds one. `saved` has the same paths
    around that state. It may be the dicts and lists that orbax or msgpack gives without a target.
    """

    def take(path: tuple[Any, ...], fresh: Any) -> Any:
        node = saved
        for name in key_names(path):
            if name not in children(node):
                where = jax.tree_util.keystr(path)
                raise ArgumentError(f"restore: argument 'saved' has nothing for 'target{where}'")
            node = children(node)[name]
        return loaded("restore", fresh, node) if isinstance(fresh, RuleState) else node

    return jax.tree.map_with_path(take, target, is_leaf=lambda node: isinstance(node, RuleState))


@functools.cache
def _tell_flax() -> None:
    # A flax that does not import, as beside too new a JAX, must not stop those who never use it.
    with contextlib.suppress(ImportError, AttributeError):
        from flax import serialization

        serialization.register_serialization_state(  # type: ignore[no-untyped-call]
            RuleState,
            lambda state: serialization.to_state_dict(dict(state)),
            functools.partial(loaded, "from_state_dict", read=serialization.from_state_dict),
            # Two threads may both get here first.
            override=True,
        )
