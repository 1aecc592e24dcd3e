"""Which rule of a nesting owns which entries of state, and where optax keeps the same."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from kiln._frameworks import describe

# optax counts in rules that need no count here, and stores a setting of Muon.
_OPTAX_ONLY = ("count", "ns_coeffs")


class Mismatch(Exception):
    """Why a saved state does not fit. Whoever catches it names the caller."""


class Part(NamedTuple):
    """One use of a rule. Its entries of state go by optax's names."""

    id: str
    needed: tuple[str, ...]
    # Those that either library may lack, since no result depends on them beyond its noise.
    spare: tuple[str, ...]
    inner: tuple[Part, ...]

    @classmethod
    def of(cls, fields: Sequence[Any]) -> Part:
        name, needed, spare, inner = fields
        return cls(name, tuple(needed), tuple(spare), tuple(map(cls.of, inner)))

    def walk(self) -> Iterator[Part]:
        yield self
        for part in self.inner:
            yield from part.walk()

    def names(self) -> dict[str, str]:
        """Kiln's name for each of optax's."""
        return {field: f"{self.id}_{field}" for field in self.needed + self.spare}


def key_names(path: Sequence[Any]) -> tuple[str, ...]:
    """The same for a tree, and for the dicts and lists that flax or orbax has made of it."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def children(node: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node)
    return {key_names(path)[0]: child for path, child in pairs if path}


def _shown(saved: Any) -> str:
    return str(sorted(children(saved))) if children(saved) else describe(saved)


def _fields(saved: Any) -> Iterator[tuple[str, Any]]:
    """optax makes one rule of a chain of smaller ones, some of which it masks."""
    for name, value in children(saved).items():
        if name.isdigit() or name == "inner_state":
            yield from _fields(value)
        else:
            yield name, value


def _own(part: Part, fields: list[tuple[str, Any]]) -> dict[str, Any]:
    names, found = part.names(), [name for name, _ in fields]
    extra = [name for name in found if name not in names or found.count(name) > 1]
    if not set(part.needed) <= set(found) or not set(extra) <= set(_OPTAX_ONLY):
        raise Mismatch(
            f"{part.id} keeps {sorted(part.needed)}, where it has {sorted(found) or 'nothing'}"
        )
    return {names[name]: value for name, value in reversed(fields) if name in names}


def _paths(tree: Any) -> set[tuple[str, ...]]:
    return {key_names(path) for path, _ in jax.tree.leaves_with_path(tree)}


def _branch(part: Part, labelled: Any, fresh: dict[str, Any]) -> dict[str, Any]:
    """A branch of a multi_transform is known by the leaves that it has state for."""
    for masked in children(labelled).values():
        with contextlib.suppress(Mismatch):
            entries = from_optax(part, children(masked).get("inner_state"), fresh)
            if all(_paths(fresh.get(name)) <= _paths(value) for name, value in entries.items()):
                return entries
    raise Mismatch(f"none of the labels {_shown(labelled)} has {part.id}'s state for its leaves")


def from_optax(part: Part, saved: Any, fresh: dict[str, Any]) -> dict[str, Any]:
    """The entries of `part` and of the rules inside it, from optax's state of the same nesting."""
    if not jax.tree.leaves(saved) and not any(one.needed for one in part.walk()):
        return {}
    if not part.inner:
        return _own(part, list(_fields(saved)))
    fields = children(saved)
    entries: dict[str, Any] = {}
    has_check = bool(jax.tree.leaves(fields.pop("skip_state", ())))
    if has_check and part.id.startswith("apply_if_finite"):
        # It stands for MultiSteps' `skip_not_finite`, which counts nothing.
        return from_optax(part.inner[0], saved, fresh)
    if not part.needed and "inner_states" in fields:
        for inner in part.inner:
            if any(one.needed for one in inner.walk()):
                entries |= _branch(inner, fields["inner_states"], fresh)
        return entries
    if part.needed:
        places = [name for name in fields if name.endswith("_state")]
        entries = _own(part, [field for field in fields.items() if field[0] not in places])
        fields = {name: fields[name] for name in places}
    else:
        places = [str(index) for index in range(len(part.inner))]
    if len(places) != len(part.inner) or set(places) != set(fields):
        raise Mismatch(f"{part.id} holds {len(part.inner)} rules, where it has {_shown(saved)}")
    for inner, place in zip(part.inner, places, strict=True):
        entries |= from_optax(inner, fields[place], fresh)
    return entries
