"""Errors for the derivatives that torch cannot take through a custom operator."""

from collections.abc import Callable
from typing import Any

from torch.autograd import forward_ad

from kiln._errors import Error


def no_forward_mode(name: str) -> Error:
    return Error(f"{name}: it has no forward-mode derivative")


def call_operator(name: str, operator: Callable[..., Any], *inputs: Any) -> Any:
    # torch would take the missing tangent for 0. A transform may hide the tangents of the inputs.
    if forward_ad._current_level >= 0:
        raise no_forward_mode(name)
    try:
        return operator(*inputs)
    except RuntimeError as error:
        # Only torch can tell whether a transform asks for a gradient of these inputs.
        if "must override the setup_context" not in str(error):
            raise
    raise Error(f"{name}: torch.func cannot take its gradient; use torch.autograd.grad")
