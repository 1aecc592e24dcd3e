"""Works out the dtype and shape of an `out` tensor from a kernel's other tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from kiln._core import Parameter

# The kernel language's names, and those of NumPy, JAX and torch.
_IRREGULAR = {
    "bool": "bool",
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
}
DTYPES = _IRREGULAR | {
    f"{kind[0]}{bits}": f"{kind}{bits}"
    for kind in ("int", "uint", "float")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


class Output(NamedTuple):
    """Where it gets its dtype and sizes. A source is known by its position."""

    dtype: str | int  # One of DTYPES, or a source.
    sizes: list[int | tuple[int, slice]]  # A constant, or a source and a part of its shape.
    optional_axes: int  # How many of the first sizes it may lack.

    def shape(self, shapes: Mapping[int, tuple[Any, ...]]) -> tuple[Any, ...]:
        """`shapes` are those of the sources. Their sizes may be a tracer's symbols."""
        shape: tuple[Any, ...] = ()
        for i, part in enumerate(self.sizes):
            sizes = (part,) if isinstance(part, int) else shapes[part[0]][part[1]]
            # An axis that its source lacks has size 1, unless the output can lack it too.
            shape += sizes if sizes or (i < self.optional_axes and not shape) else (1,)
        return shape


def plan_output(output: Parameter, sources: Mapping[int, Parameter]) -> Output | None:
    """None if those tensors do not decide it."""
    dtypes: dict[str, str | int] = {name: name for name in DTYPES}
    sizes: dict[object, tuple[int, slice]] = {}
    for i, source in sources.items():
        dtypes.setdefault(source["type"], i)
        # From the end, so that an optional axis which the source lacks gives nothing.
        for axis, key in enumerate(source["axes"], -len(source["axes"])):
            if isinstance(key, str):
                part = slice(None) if source["is_erased"] else slice(axis, axis + 1 or None)
                sizes.setdefault(key, (i, part))
    axes = output["axes"]
    if output["type"] not in dtypes or not all(isinstance(k, int) or k in sizes for k in axes):
        return None
    parts = [key if isinstance(key, int) else sizes[key] for key in axes]
    optional_axes = 1 if output["is_erased"] else output["optional_axes"]
    return Output(dtypes[output["type"]], parts, optional_axes)
