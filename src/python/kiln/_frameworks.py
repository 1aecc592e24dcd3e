"""What the extension must know about a Python type. It asks once for each.

No framework is imported here: whoever holds one of its objects has done that already.
"""

import functools
import numbers
import reprlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from kiln import _tracing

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
    requires_grad: object = None
    is_grad_enabled: Callable[[], bool] | None = None
    is_negated: Callable[[Any], bool] | None = None
    storage_offset: Callable[[Any], int] | None = None
    mark_written: Callable[[list[Any]], None] | None = None
    # `obstacle` is asked only if `is_tracing`, or if a module's global lacks its ordinary value.
    obstacle: Callable[[Any], str | None] | None = None
    is_tracing: Callable[[], bool] | None = None
    mode_flags: tuple[tuple[ModuleType, str, object], ...] = ()
    is_immutable: bool = False
    frees_in_stream_order: bool = False


@functools.cache
def _torch() -> Framework:
    torch = sys.modules["torch"]
    return Framework(
        exchange_api=getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        # Unlike Tensor.__dlpack__, this takes a parameter, and a tensor on any GPU.
        export=torch.utils.dlpack.to_dlpack,
        current_stream=lambda device: torch.cuda.current_stream(device).cuda_stream,
        requires_grad=torch.Tensor.requires_grad,
        is_grad_enabled=torch.is_grad_enabled,
        is_negated=torch.Tensor.is_neg,
        storage_offset=torch.Tensor.storage_offset,
        mark_written=torch._C._increment_version,
        obstacle=_tracing.obstacle,
        is_tracing=torch._C._is_tracing,
        mode_flags=(
            (torch.utils._python_dispatch, "_is_in_torch_dispatch_mode", False),
            (torch.fx._symbolic_trace, "_is_fx_tracing_flag", False),
            (torch.autograd.forward_ad, "_current_level", -1),
        ),
        frees_in_stream_order=True,
    )


@functools.cache
def _cupy() -> Framework:
    cupy = sys.modules["cupy"]
    return Framework(
        export=functools.partial(_export, stream=_NO_SYNCHRONIZATION),
        current_stream=lambda device: cupy.cuda.get_current_stream(device).ptr,
        frees_in_stream_order=True,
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
    if any(_derives_from(cls, module, name) for module, name in _tracing.STAND_INS):
        return _tracing.left_out(f"is a {cls.__name__} of a torch tracer")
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
