"""What is worked out from a layout, and kept until somebody writes to that layout."""

import contextlib
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from kiln._errors import Error
from kiln.torch._block_layout import live_blocks

T = TypeVar("T")


@dataclass
class _Seen:
    values: Tensor
    is_current: bool = True
    results: dict[Hashable, Any] = field(default_factory=dict)


# For each storage, its views.
_seen: weakref.WeakKeyDictionary[object, dict[Hashable, _Seen]] = weakref.WeakKeyDictionary()


def _watch(layout: Tensor) -> None:
    """Marks the storage as copy-on-write. With the clone gone, a write just clears the mark.

    The version counter would miss a write through `.data`, and a comparison waits for the GPU.
    """
    # Memory that torch does not own cannot be marked, and is compared at every call.
    if layout.untyped_storage().resizable():
        with contextlib.suppress(RuntimeError):
            torch._lazy_clone(layout.detach())


def derived(caller: str, layout: Tensor, key: Hashable, make: Callable[[Tensor], T]) -> T:
    """`make` of a copy of `layout` on the CPU. `key` must say all else that it depends on."""
    storage = layout.untyped_storage()
    views = _seen.get(storage) or _seen.setdefault(storage, {})
    # A storage that NumPy has seen is not resizable, and may be written behind torch's back.
    if not (storage.resizable() and torch._C._is_cow_tensor(layout)):  # type: ignore[attr-defined]
        for other in views.values():
            other.is_current = False
    view = layout.storage_offset(), layout.shape, layout.stride(), layout.dtype
    seen = views.get(view)
    if seen is None or not seen.is_current:
        if layout.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Error(
                f"{caller}: the layout is new or may have changed, and cannot be read while a CUDA "
                "graph is captured; make one ordinary call first"
            )
        if seen is None or not torch.equal(layout.cpu(), seen.values):
            seen = views[view] = _Seen(live_blocks(caller, layout))
        seen.is_current = True
        _watch(layout)
    result: T | None = seen.results.get(key)
    if result is None:
        result = seen.results[key] = make(seen.values)
    return result
