"""The attention kernels as one differentiable function, and as the operator kiln::attention."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import kiln
from kiln._errors import Error
from kiln.torch._derivatives import call_operator, no_forward_mode

# What follows q, k and v. Past `heads_last`, these are the kernels' parameters of the same names.
OPTIONS = {
    "heads_last": "bool?",
    "bias": "Tensor?",
    "mask": "Tensor?",
    "slopes": "Tensor?",
    "q_offsets": "Tensor?",
    "k_offsets": "Tensor?",
    "seed": "Tensor?",
    "block_groups": "Tensor?",
    "block_units": "Tensor?",
    "scale": "float?",
    "softcap": "float?",
    "dropout": "float?",
    "window_left": "SymInt?",
    "window_right": "SymInt?",
    "max_q_len": "SymInt?",
    "max_k_len": "SymInt?",
    "causal": "bool?",
    "top_left": "bool?",
    "deterministic": "bool?",
}
_BACKWARD_ONLY = ("max_k_len", "deterministic")
# q, k, v, heads_last and the optional tensors.
_SCALARS_FROM = 4 + list(OPTIONS.values()).count("Tensor?")


def _given(options: tuple[Any, ...]) -> dict[str, Any]:
    return {name: value for name, value in zip(OPTIONS, options, strict=True) if value is not None}


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    batch, heads, length, _ = q.shape
    outer = (batch, length, heads) if options[0] else (batch, heads, length)
    lse = q.new_empty((batch, heads, length), dtype=torch.float32)
    return q.new_empty((*outer, v.shape[3])), lse


def _forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    o, lse = _empty_outputs(q, k, v, *options)
    named = _given(options)
    for name in _BACKWARD_ONLY:
        named.pop(name, None)
    if "q_offsets" in named:
        # Tokens past the last sequence belong to no program.
        o.zero_()
        lse.fill_(-math.inf)
    written = o.transpose(1, 2) if named.pop("heads_last", False) else o
    kiln.kernel("attention")(q, k, v, written, lse, **named)
    return o, lse


def _empty_gradients(
    d_o: Tensor, d_lse: Tensor | None, o: Tensor, lse: Tensor, of_bias: bool, *inputs: Any
) -> list[Tensor]:
    q, k, v, _, bias = inputs[:5]
    gradients = [torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)]
    return [*gradients, lse.new_empty(bias.shape)] if of_bias else gradients


def _backward(
    d_o: Tensor, d_lse: Tensor | None, o: Tensor, lse: Tensor, of_bias: bool, *inputs: Any
) -> list[Tensor]:
    gradients = _empty_gradients(d_o, d_lse, o, lse, of_bias, *inputs)
    named = _given(inputs[3:])
    # The gradient of a sum is one element, expanded, which the kernel would read slowly.
    if not d_o.is_contiguous() and not d_o.transpose(1, 2).is_contiguous():
        d_o = d_o.contiguous()
    if named.pop("heads_last", False):
        o, d_o = o.transpose(1, 2), d_o.transpose(1, 2)
    if "q_offsets" in named:
        for gradient in gradients:
            gradient.zero_()
    if of_bias:
        named["d_bias"] = gradients[3]
    named["deterministic"] = (
        named.get("deterministic", False) or torch.are_deterministic_algorithms_enabled()
    )
    kiln.kernel("attention_backward")(
        *inputs[:3], o, lse, d_o, *gradients[:3], d_lse=d_lse, **named
    )
    return gradients


def _needs_operator(tensor: Tensor) -> bool:
    """Whether torch is tracing or transforming. Otherwise its dispatcher would only cost time."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:3], *inputs[4:_SCALARS_FROM])
    ctx.heads_last, ctx.scalars = inputs[3], inputs[_SCALARS_FROM:]


def _gradients(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    o, lse, q, k, v, bias, *tensors = ctx.saved_tensors
    inputs = (q, k, v, ctx.heads_last, bias, *tensors, *ctx.scalars)
    if d_o is None:
        d_o = torch.zeros_like(o)
    of_bias = ctx.needs_input_grad[4]
    run = _backward_operator if torch.is_grad_enabled() or _needs_operator(d_o) else _backward
    dq, dk, dv, *d_bias = run(d_o, d_lse, o, lse, of_bias, *inputs)
    return dq, dk, dv, None, d_bias[0].to(bias.dtype) if of_bias else None, *_NO_GRADIENTS


_NO_GRADIENTS = (None,) * (len(OPTIONS) - 2)


class _Attention(torch.autograd.Function):
    """Each input costs torch time, so those that can have no gradient come as one."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        inputs = (*inputs[:-1], *inputs[-1])
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, *gradients)[:6]


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise Error("attention: its gradients have no gradient of their own")


_inputs = ", ".join(["Tensor q, Tensor k, Tensor v", *(f"{t} {n}" for n, t in OPTIONS.items())])
_operator = torch.library.custom_op(
    "kiln::attention",
    torch.no_grad()(_forward),
    mutates_args=(),
    schema=f"({_inputs}) -> (Tensor, Tensor)",
)
_operator.register_fake(_empty_outputs)
_operator.register_autograd(_gradients, setup_context=_save)
_backward_operator = torch.library.custom_op(
    "kiln::attention_backward",
    torch.no_grad()(_backward),
    mutates_args=(),
    schema="(Tensor d_o, Tensor? d_lse, Tensor o, Tensor lse, bool of_bias, "
    f"{_inputs}) -> Tensor[]",
)
_backward_operator.register_fake(_empty_gradients)
_backward_operator.register_autograd(_refuse_second_derivative)


def run(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """`options` holds some of OPTIONS, in their types."""
    values = [options.get(name) for name in OPTIONS]
    if _needs_operator(q):
        o, lse = call_operator("attention", _operator, q, k, v, *values)
    elif forward_ad._current_level >= 0 and any(map(_has_tangent, (q, k, v, *values))):
        raise no_forward_mode("attention")
    elif torch.is_grad_enabled():
        o, lse = _Attention.apply(q, k, v, *values[:2], values[2:])  # type: ignore[no-untyped-call]
    else:
        o, lse = _forward(q, k, v, *values)
    return o, lse
