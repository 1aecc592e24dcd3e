"""What every front end of attention shares: its arguments, autocast and the dropout's seed."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kiln._errors import ArgumentError
from kiln._frameworks import describe
from kiln.torch._attention_operator import LEARNED, OPTIONS, TRANSPOSED, Options, Origin, run
from kiln.torch._memo import front_end
from kiln.torch._operator import of_one_dtype
from kiln.torch._scalars import integer, real

# The kernel rounds the probability to a multiple of 2^-16, and takes none that rounds to 1.
_DROPS_ALL = 1 - 2.0**-17
_LEAST_SCALE = torch.finfo(torch.float32).tiny
_RANKS = {"bias": 4, "mask": 4, "slopes": 2, "sinks": 2}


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
            f"{caller}: argument '{name}' is a nested tensor; only "
            "kiln.torch.scaled_dot_product_attention takes those, as its query, key and value"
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
    probability = float(value) if type(value) is bool else real(caller, name, value)
    if not 0 <= probability <= 1:
        raise ArgumentError(
            f"{caller}: argument '{name}' must be from 0 to 1, but got {probability}"
        )
    return probability if probability > 0 else None


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """A view with as many leading axes of size 1 as it lacks."""
    return tensor[(None,) * (rank - tensor.ndim)] if tensor.ndim < rank else tensor


def converted(caller: str, name: str, value: Any) -> Any:
    kind = "bool?" if name == TRANSPOSED else OPTIONS[name]
    if kind == "bool?":
        return bool(value)
    if name not in LEARNED:
        refuse_gradient(caller, "alibi_slopes" if name == "slopes" else name, value)
    if kind == "float?":
        return real(caller, name, value)
    if kind == "SymInt?":
        return integer(caller, name, value)
    require_tensor(caller, name, value, *(["heads"] if name == "sinks" else []))
    if name == "sinks" and value.is_floating_point():
        value = value.float()
    return with_rank(value, _RANKS.get(name, 1))


def with_positive_scale(q: Tensor, options: Options) -> Tensor:
    """The kernels take no other, so this may change the option, and give queries to match."""
    scale = options.get("scale")
    if scale is None or not scale < _LEAST_SCALE:
        return q
    if q.itemsize == 1:
        # torch has no arithmetic in FP8.
        q = q.bfloat16()
    q, options["scale"] = (-q, -scale) if scale <= -_LEAST_SCALE else (q * 0, 1.0)
    return q


def attend(caller: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The output and each row's log-sum-exp, for inputs that are [batch, heads, length, dim].

    The output is contiguous, and with `heads_last` is [batch, length, heads, dim].
    """
    if is_dynamo_compiling():
        return attend_for(None, caller, q, k, v, options)
    return _known(caller, q, k, v, options)  # type: ignore[no-any-return]


def _attend_anew(*arguments: Any) -> tuple[Tensor, Tensor]:
    return attend_for((_known, arguments), *arguments)


_known = front_end(_attend_anew)


def attend_for(
    origin: Origin | None, caller: str, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """`attend`, for a front end that has a Memo of its own."""
    values = {name: converted(caller, name, x) for name, x in options.items() if x is not None}
    q, k, v = of_one_dtype(q, k, v)
    q = with_positive_scale(q, values)
    if values.get("dropout", 0) >= _DROPS_ALL:
        del values["dropout"]
        o, lse = run(q, k, v, values)
        return o * 0, lse
    return run(q, k, v, values, origin)
