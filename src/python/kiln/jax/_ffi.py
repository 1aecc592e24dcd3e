"""Calls a kernel on JAX arrays. src/python/extension/xla.hpp describes the attributes."""

import functools
from typing import Any

import jax
import numpy as np

from kiln import _core
from kiln.optim._rule import Stage

_TARGET = "kiln_kernel_v1"
_ABSENT, _OPERAND, _RESULT, _NUMBER = range(4)


@functools.cache
def _register() -> None:
    """Not on import, since it settles the options that kiln.configure may still change."""
    jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(False), platform="cpu")
    jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(True), platform="CUDA")


def call(stage: Stage, arguments: dict[str, Any]) -> dict[str, Any]:
    """The new values of the arguments that the kernel writes.

    Each argument is an array, a float, or a list of either. Those that the kernel does not declare
    are ignored. An `out` argument gives only its shape and dtype.
    """
    _register()
    sources: list[int] = []
    numbers: list[float] = []
    operands: list[Any] = []
    aliased: dict[int, Any] = {}
    results: list[Any] = []
    places: dict[str, int | slice] = {}
    for parameter in stage.kernel._parameters:
        value = arguments.get(parameter["name"])
        is_list = isinstance(value, list)
        items: list[Any] = value if isinstance(value, list) else [value]
        if value is None:
            source = _ABSENT
        elif isinstance(items[0], float):
            source = _NUMBER
            numbers += items
        elif parameter["is_written"]:
            source, first = _RESULT, len(results)
            places[parameter["name"]] = slice(first, first + len(items)) if is_list else first
            results += [jax.ShapeDtypeStruct(item.shape, item.dtype) for item in items]
            if parameter["is_read"]:
                aliased.update(enumerate(items, first))
        else:
            source = _OPERAND
            operands += items
        sources += [source, len(items) if is_list else -1]

    aliases = dict(enumerate(aliased, len(operands)))
    function = jax.ffi.ffi_call(
        _TARGET, results, vmap_method="sequential", input_output_aliases=aliases
    )
    outputs = function(
        *operands,
        *aliased.values(),
        text=stage.text,
        sources=np.array(sources, np.int64),
        # XLA has no type for an empty array.
        numbers=np.array(numbers or [0], np.float64),
    )
    return {name: list(outputs)[place] for name, place in places.items()}
