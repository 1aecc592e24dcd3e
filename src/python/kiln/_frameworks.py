"""What the extension must know about a Python type. It asks once for each.

No framework is imported here: whoever holds one of its objects has done that already.
"""

import functools
import numbers
import reprlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_DLPACK_GPUS = (2, 13)
_LEGACY_STREAM = 1
_NO_SYNCHRONIZATION = -1


def _export(tensor: Any, stream: int = _LEGACY_STREAM) -> object:
    options = {"stream": stream} if tensor.__dlpack_device__()[0] in _DLPACK_GPUS else {}
    try:
        return tensor.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # Before DLPack 1.0 there was no max_version.
        return tensor.__dlpack__(**options)


@dataclass(frozen=True)
class Framework:
    """With the defaults, a tensor is exported for CUDA's legacy stream and used there."""

    exchange_api: object = None
    export: Callable[[Any], object] = _export
    current_stream: Callable[[int], int] | None = None
    is_grad_enabled: Callable[[], bool] | None = None
    is_negated: Callable[[Any], bool] | None = None
    mark_written: Callable[[list[Any]], None] | None = None
    is_immutable: bool = False


@functools.cache
def _torch() -> Framework:
    torch = sys.modules["torch"]
    return Framework(
        exchange_api=getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        # Unlike Tensor.__dlpack__, this takes a parameter, and a tensor on any GPU.
        export=torch.utils.dlpack.to_dlpack,
        current_stream=lambda device: torch.cuda.current_stream(device).cuda_stream,
        is_grad_enabled=torch.is_grad_enabled,
        is_negated=torch.Tensor.is_neg,
        mark_written=torch._C._increment_version,
    )


@functools.cache
def _cupy() -> Framework:
    cupy = sys.modules["cupy"]
    return Framework(
        export=functools.partial(_export, stream=_NO_SYNCHRONIZATION),
        current_stream=lambda device: cupy.cuda.get_current_stream(device).ptr,
    )


def _derives_from(cls: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(cls, base)


def classify(cls: Any) -> Framework | type | str | None:
    """A tensor's framework, a scalar's built-in type, why it is refused, or None if unknown."""
    if cls is bool or _derives_from(cls, "numpy", "bool_"):
        return bool
    if issubclass(cls, numbers.Real):
        return int if issubclass(cls, numbers.Integral) else float
    if _derives_from(cls, "torch", "Tensor"):
        if cls.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
            return (
                f"is a {cls.__name__}, which has no plain memory of its own; "
                "pass the tensor that it wraps, such as a DTensor's to_local()"
            )
        return _torch()
    if _derives_from(cls, "cupy", "ndarray"):
        return _cupy()
    if not hasattr(cls, "__dlpack__"):
        return None
    return Framework(
        exchange_api=getattr(cls, "__dlpack_c_exchange_api__", None),
        # JAX exports its arrays without the read-only flag.
        is_immutable=cls.__module__.partition(".")[0] in ("jax", "jaxlib"),
    )


def describe(value: object) -> str:
    """Finishes "but got ..." for a value that is neither a number nor a tensor."""
    return f"the {type(value).__name__} {reprlib.repr(value)}"
