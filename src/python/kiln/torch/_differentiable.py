"""A forward kernel, and a backward one or its derivative, as one torch operator."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kiln._errors import ArgumentError
from kiln.torch._functional import Backward, DerivedBackward, Functional

if TYPE_CHECKING:
    from kiln._core import Kernel

_functions: dict[str, Callable[..., Any]] = {}


def _check_pair(forward: Functional, backward: Functional) -> None:
    readable = {*forward.inputs, *forward.outputs, *(f"grad_{name}" for name in forward.outputs)}
    writable = {f"grad_{name}" for name in forward.inputs if name in forward.tensors}
    for names, allowed, verb in (
        (backward.inputs, readable, "read"),
        (backward.outputs, writable, "write"),
    ):
        for name in names:
            if name not in allowed:
                raise ArgumentError(
                    f"{backward.name}: the backward of {forward.name} can {verb} only "
                    f"{', '.join(sorted(allowed))}, but has a parameter '{name}'"
                )


def differentiable(forward: Kernel, backward: Kernel | None = None) -> Callable[..., Any]:
    """A function that takes `forward`'s inputs, returns its `out` tensors and has a gradient.

    The compiler derives the gradient, unless there is a `backward`. That finds its arguments by
    name. It may read any parameter of `forward`, and `grad_y` for an output `y`. It writes `grad_x`
    for each input `x` that has a gradient.
    """
    # torch's compile cache and exported programs know an operator by its name alone.
    texts = " ".join(kernel._reference for kernel in (forward, backward) if kernel is not None)
    name = f"{forward._name}_{hashlib.sha256(texts.encode()).hexdigest()[:16]}"
    if name not in _functions:
        ahead = Functional(forward)
        back = DerivedBackward(forward) if backward is None else Backward(backward)
        if backward is not None:
            _check_pair(ahead, back)
        _functions[name] = _register(name, ahead, back)
    return _functions[name]


def _register(name: str, ahead: Functional, back: Backward) -> Callable[..., Any]:
    back_operator = back.register(ahead.name, f"{name}_backward")

    def save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
        values = dict(zip(ahead.inputs + ahead.outputs, [*inputs, *output], strict=True))
        kept = {name: values[name] for name in back.inputs if name in values}
        ctx.names = [name for name, value in kept.items() if isinstance(value, torch.Tensor)]
        ctx.save_for_backward(*(kept.pop(name) for name in ctx.names))
        ctx.scalars = kept
        # An output that the loss does not use then has None, and `backward` need not read it.
        ctx.set_materialize_grads(False)
        ctx.outputs = [{"size": y.shape, "dtype": y.dtype, "device": y.device} for y in output]

    def gradients(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        needs = dict(zip(ahead.inputs, ctx.needs_input_grad, strict=False))
        for name, is_needed in needs.items():
            if is_needed and f"grad_{name}" not in back.outputs:
                raise ArgumentError(
                    f"{ahead.name}: argument '{name}' requires a gradient, but {back.name} "
                    f"writes no 'grad_{name}'"
                )
        values = ctx.scalars | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        for name, grad, like in zip(ahead.outputs, grads, ctx.outputs, strict=True):
            if f"grad_{name}" in back.inputs:
                values[f"grad_{name}"] = torch.zeros(**like) if grad is None else grad
            elif grad is not None:
                raise ArgumentError(
                    f"{ahead.name}: output '{name}' has a gradient, but {back.name} reads no "
                    f"'grad_{name}'; detach that output"
                )
        needed = [f"grad_{name}" for name in needs if needs[name]]
        results = back.gradients(back_operator, values, needed)
        return tuple(results[f"grad_{name}"] if needs[name] else None for name in needs)

    operator = ahead.register(ahead.name, name, save=save, gradients=gradients)

    def call(*args: Any, **kwargs: Any) -> Any:
        results = operator(*ahead.ordered(args, kwargs))
        return results[0] if len(results) == 1 else tuple(results)

    call.__name__ = ahead.name
    return call
