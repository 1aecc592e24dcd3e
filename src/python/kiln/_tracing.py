"""torch's tracers and forward-mode derivatives see operators, and a plain call is none."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

# The types that tracers pass in place of tensors.
STAND_INS = (
    ("torch._subclasses.fake_tensor", "FakeTensor"),
    ("torch._subclasses.functional_tensor", "FunctionalTensor"),
    ("torch.fx", "Proxy"),
)


def left_out(circumstance: str) -> str:
    """Finishes "argument 'x' ..."."""
    return (
        f"{circumstance}, which would leave this call out of its graph; trace an operator that "
        "makes the call, from kiln.torch.differentiable or torch.library.custom_op"
    )


def obstacle(tensor: Any) -> str | None:
    """Why a plain call cannot take a torch tensor in this thread's modes, if it cannot."""
    torch = sys.modules["torch"]
    if tracer := _tracer(torch):
        return left_out(f"is being traced by {tracer}")
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        return "has a forward-mode derivative, which this call would lose; pass its primal"
    return None


def _tracer(torch: Any) -> str | None:
    """A tracer steps aside while an operator runs, so the calls inside one are let through."""
    keys = torch._C._TorchDispatchModeKey
    if torch._C._get_dispatch_mode(keys.PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(
        keys.PROXY
    ):
        return "make_fx or torch.export"
    if torch._C._get_dispatch_mode(keys.FAKE):
        return "a FakeTensorMode"
    if torch._C._is_tracing() and not _is_replayed_by_jit():
        return "torch.jit.trace"
    if getattr(torch.fx._symbolic_trace, "_is_fx_tracing_flag", True) and _is_called_by_fx():
        return "torch.fx"
    return None


def _callers() -> Iterator[tuple[str, str]]:
    """The module and the name of each function on the stack, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        frame = frame.f_back


def _is_replayed_by_jit() -> bool:
    """A traced graph calls an autograd.Function again, but ONNX takes only the operators in it."""
    onnx = sys.modules.get("torch.onnx")
    if onnx is not None and onnx.is_in_onnx_export():
        return False
    return ("torch.autograd.function", "apply") in _callers()


def _is_called_by_fx() -> bool:
    """Its flag is one for all threads, and stays set inside an operator."""
    for module, function in _callers():
        if module == "torch._ops":
            return False
        if (module, function) == ("torch.fx._symbolic_trace", "trace"):
            return True
    return False
