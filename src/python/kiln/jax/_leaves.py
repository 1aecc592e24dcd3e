"""The leaves of a model that a rule steps. The others may be None, functions or anything else."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kiln._errors import ArgumentError
from kiln.optim._members import Label, Labels, is_dimension_numbers
from kiln.optim._rule import float_dtype, mask_value

_structure: Any = jax.tree.structure
_flatten: Any = jax.tree.flatten


def refusal(problem: str) -> ArgumentError:
    return ArgumentError(f"transform: {problem}")


def _is_none(node: object) -> bool:
    return node is None


def _is_numeric(leaf: Any) -> bool:
    """Not so a random key, nor the float0 that is an integer's gradient."""
    if isinstance(leaf, int | float | complex):
        return True
    dtype = getattr(leaf, "dtype", None)
    if dtype is None or isinstance(leaf, type):
        return False
    return bool(jnp.issubdtype(dtype, np.number) or dtype == np.bool_)


def numeric(tree: Any) -> Any:
    """`tree`, with None for every other leaf."""
    return jax.tree.map(lambda leaf: leaf if _is_numeric(leaf) else None, tree)


def beside(name: str, function: Callable[[Any, Any], Any], like: Any, tree: Any) -> Any:
    """Maps over the leaves and the Nones of `like`, with what `tree` has in their places."""
    leaves, structure = _flatten(like, is_leaf=_is_none)
    try:
        others = structure.flatten_up_to(tree)
    except (ValueError, TypeError):
        others = None
    if others is None:
        raise refusal(f"'{name}' is a {_structure(tree)}, but must be a {_structure(like)}")
    return structure.unflatten(map(function, leaves, others))


def pruned(name: str, tree: Any, like: Any) -> Any:
    """`tree`, with None where `like` has it."""
    return beside(name, lambda leaf, other: None if leaf is None else other, like, tree)


def newer(new: Any, old: Any) -> Any:
    return old if new is None else new


def replaced(name: str, new: Any, tree: Any) -> Any:
    """`tree`, with each leaf that `new` has in place of its own, and in the dtype of its own."""
    return beside(
        name,
        lambda leaf, old: old if leaf is None else leaf.astype(jnp.result_type(old)),
        new,
        tree,
    )


def as_float(leaf: Any) -> Any:
    """Integers take part as numbers, as they do in optax."""
    array = jnp.asarray(leaf)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(jnp.float32)


def members(name: str, tree: Any, like: Any) -> list[Any]:
    """The leaves of `tree` as float arrays. They must be laid out as those of `like`."""
    if _structure(tree) != _structure(like):
        raise refusal(f"'{name}' is a {_structure(tree)}, but must be a {_structure(like)}")
    leaves = [as_float(leaf) for leaf in jax.tree.leaves(tree)]
    for leaf, (path, other) in zip(leaves, jax.tree.leaves_with_path(like), strict=True):
        where = name + jax.tree_util.keystr(path)
        float_dtype("transform", where, leaf.dtype)
        if leaf.shape != jnp.shape(other):
            raise refusal(f"'{where}' has shape {leaf.shape}, but must have {jnp.shape(other)}")
    return leaves


def _spread(argument: str, given: Any, params: Any, like: Any) -> list[Any]:
    """A value for each leaf of `like`. One that is given may stand for a whole subtree."""
    is_function = callable(given) and all(map(callable, jax.tree.leaves(given)))
    values, structure = _flatten(
        given(params) if is_function else given,
        is_leaf=lambda node: node is None or is_dimension_numbers(node),
    )
    try:
        parts = structure.flatten_up_to(like)
    except ValueError as error:
        raise refusal(f"argument '{argument}' does not fit the parameters: {error}") from None
    return [x for x, part in zip(values, parts, strict=True) for _ in jax.tree.leaves(part)]


def mask_values(mask: Any, params: Any, like: Any) -> tuple[float, ...]:
    return tuple(mask_value("transform", flag) for flag in _spread("mask", mask, params, like))


def label_values(labels: Labels, params: Any, like: Any) -> tuple[Label, ...]:
    values = _spread(labels.argument, labels.given, params, like)
    return tuple(labels.label("transform", value) for value in values)
