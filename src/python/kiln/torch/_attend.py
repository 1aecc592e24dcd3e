"""What every front end of attention shares: its arguments, autocast and the dropout's seed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kiln._errors import ArgumentError
from kiln._frameworks import describe
from kiln.torch._attention_operator import OPTIONS, run
from kiln.torch._scalars import integer, real


def is_causal_bias(value: object) -> bool:
    """Whether it is from torch.nn.attention.bias: a tensor whose elements mean nothing."""
    return type(value).__name__ == "CausalBias"


def require_tensor(caller: str, name: str, value: object, *axes: str) -> None:
    """With `axes`, the tensor must have that many."""
    if not isinstance(value, Tensor):
        raise ArgumentError(
            f"{caller}: argument '{name}' must be a torch tensor, but got {describe(value)}"
        )
    if value.is_nested:
        raise ArgumentError(
            f"{caller}: argument '{name}' is a nested tensor; pad it, or pack it for "
            "kiln.compat.flash_attn.flash_attn_varlen_func"
        )
    if is_causal_bias(value):
        raise ArgumentError(
            f"{caller}: argument '{name}' is a CausalBias, which holds no values; use 'causal'"
        )
    if axes and value.ndim != len(axes):
        raise ArgumentError(
            f"{caller}: argument '{name}' must be [{', '.join(axes)}], "
            f"but has shape {list(value.shape)}"
        )


def refuse_gradient(caller: str, name: str, value: object) -> None:
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"{caller}: argument '{name}' requires a gradient, but can have none; detach it"
        )


def dropout_of(caller: str, name: str, value: object) -> float | None:
    probability = real(caller, name, value)
    if not 0 <= probability < 1:
        raise ArgumentError(
            f"{caller}: argument '{name}' must be at least 0 and less than 1, but got {probability}"
        )
    return probability if probability > 0 else None


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """A view with as many leading axes of size 1 as it lacks."""
    return tensor[(None,) * (rank - tensor.ndim)] if tensor.ndim < rank else tensor


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """As torch casts the operands of a matrix product."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return [
        x.to(dtype) if x.dtype != dtype and x.is_floating_point() and x.itemsize < 8 else x
        for x in tensors
    ]


def _converted(caller: str, name: str, value: Any) -> Any:
    kind = OPTIONS[name]
    if kind == "bool?":
        return bool(value)
    if name != "bias":
        refuse_gradient(caller, "alibi_slopes" if name == "slopes" else name, value)
    if kind == "float?":
        return real(caller, name, value)
    if kind == "SymInt?":
        return integer(caller, name, value)
    require_tensor(caller, name, value)
    return with_rank(value, 4 if name in ("bias", "mask") else 2 if name == "slopes" else 1)


def attend(caller: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The output and each row's log-sum-exp, for inputs that are [batch, heads, length, dim].

    The output is contiguous, and with `heads_last` is [batch, length, heads, dim].
    """
    values = {
        name: _converted(caller, name, value)
        for name, value in options.items()
        if value is not None
    }
    # A caller who chose one 16-bit dtype keeps it, as with flash-attention.
    if q.dtype == torch.float32 or not q.dtype == k.dtype == v.dtype:
        q, k, v = autocast(q, k, v)
    scale = values.get("scale")
    if scale is not None and scale <= 0:
        # The kernel takes only a positive scale.
        q, values["scale"] = (-q, -scale) if scale < 0 else (q * 0, 1.0)
    if "dropout" in values:
        # Drawn on the device, so that checkpointing replays it and a CUDA graph renews it.
        values["seed"] = torch.randint(1 << 62, (1,), device=q.device)
    return run(q, k, v, values)
