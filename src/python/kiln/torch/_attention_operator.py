"""The attention kernels as one differentiable function, and as the operator kiln::attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import kiln
from kiln.torch._batching import Split
from kiln.torch._operator import Operator, Rules, needs_operator, no_forward_mode

# What follows q, k and v. Past `heads_last`, these are the kernels' parameters of the same names.
# `sinks` is [1, heads] here, so that its heads are on the same axis as the others'.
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
    "sinks": "Tensor?",
}
# The options that may have a gradient.
LEARNED = ("bias", "sinks")
_BACKWARD_ONLY = ("max_k_len", "deterministic")
_POSITIONS = {name: i for i, name in enumerate(("q", "k", "v", *OPTIONS))}
# d_o, d_lse, o, lse and of_bias come before those in the backward operator.
_BACKWARD_SHIFT = 5

Options = dict[str, Any]


def _named(options: tuple[Any, ...]) -> Options:
    return {name: value for name, value in zip(OPTIONS, options, strict=False) if value is not None}


def _ordered(options: Options) -> list[Any]:
    """Without sinks, the operators have no such parameter."""
    return [options.get(name) for name in OPTIONS if name != "sinks" or name in options]


def _empty_outputs(q: Tensor, v: Tensor, heads_last: bool | None) -> tuple[Tensor, Tensor]:
    batch, heads, length, _ = q.shape
    outer = (batch, length, heads) if heads_last else (batch, heads, length)
    lse = q.new_empty(size=(batch, heads, length), dtype=torch.float32)
    return q.new_empty(size=(*outer, v.shape[3])), lse


def _forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    named = options.copy()
    heads_last = named.pop("heads_last", False)
    o, lse = _empty_outputs(q, v, heads_last)
    for name in _BACKWARD_ONLY:
        named.pop(name, None)
    if "sinks" in named:
        named["sinks"] = named["sinks"][0]
    if "q_offsets" in named:
        # Tokens past the last sequence belong to no program.
        o.zero_()
        lse.fill_(-math.inf)
    kiln.kernel("attention")(q, k, v, o.transpose(1, 2) if heads_last else o, lse, **named)
    return o, lse


def _learned(options: Options, of_bias: bool) -> list[str]:
    """The options whose gradients the backward pass gives. That of the sinks costs little."""
    return [name for name in LEARNED if name in options and (of_bias or name != "bias")]


def _empty_gradients(qkv: Sequence[Tensor], options: Options, of_bias: bool) -> list[Tensor]:
    shapes = [options[name].shape for name in _learned(options, of_bias)]
    gradients = [torch.empty_like(x) for x in qkv]
    return gradients + [qkv[0].new_empty(shape, dtype=torch.float32) for shape in shapes]


def _backward(
    given: tuple[Tensor, Tensor | None, Tensor, Tensor],
    of_bias: bool,
    qkv: Sequence[Tensor],
    options: Options,
) -> list[Tensor]:
    d_o, d_lse, o, lse = given
    named = options.copy()
    gradients = _empty_gradients(qkv, options, of_bias)
    # The gradient of a sum is one element, expanded, which the kernel would read slowly.
    if not d_o.is_contiguous() and not d_o.transpose(1, 2).is_contiguous():
        d_o = d_o.contiguous()
    if named.pop("heads_last", False):
        o, d_o = o.transpose(1, 2), d_o.transpose(1, 2)
    if "q_offsets" in named:
        for gradient in gradients:
            gradient.zero_()
    for name, gradient in zip(_learned(options, of_bias), gradients[3:], strict=True):
        named[f"d_{name}"] = gradient
    if "sinks" in named:
        named["sinks"], named["d_sinks"] = named["sinks"][0], named["d_sinks"][0]
    named["deterministic"] = (
        named.get("deterministic", False) or torch.are_deterministic_algorithms_enabled()
    )
    kiln.kernel("attention_backward")(*qkv, o, lse, d_o, *gradients[:3], d_lse=d_lse, **named)
    return gradients


def _save(ctx: Any, qkv: Sequence[Tensor], options: Options, outputs: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.scalars = scalars = options.copy()
    ctx.names = names = [name for name in options if OPTIONS[name] == "Tensor?"]
    ctx.save_for_backward(*outputs, *qkv, *map(scalars.pop, names))


def _gradients(
    ctx: Any, d_o: Tensor | None, d_lse: Tensor | None, is_plain: bool = False
) -> tuple[Tensor | None, ...]:
    """`is_plain` says that the forward pass needed no operator."""
    o, lse, q, k, v, *tensors = ctx.saved_tensors
    options = ctx.scalars | dict(zip(ctx.names, tensors, strict=True))
    if d_o is None:
        d_o = torch.zeros_like(o)
    of_bias = ctx.needs_input_grad[_POSITIONS["bias"]]
    given = d_o, d_lse, o, lse
    incoming = (d_o,) if d_lse is None else (d_o, d_lse)
    if is_plain and not torch.is_grad_enabled() and not needs_operator(*incoming):
        gradients = _backward(given, of_bias, (q, k, v), options)
    else:
        operator = _backward_operators[1 if "sinks" in options else 0]
        gradients = operator(*given, of_bias, q, k, v, *_ordered(options))
    found = dict(zip(_learned(options, of_bias), gradients[3:], strict=True))
    d_bias = found["bias"].to(options["bias"].dtype) if of_bias else None
    results = *gradients[:3], None, d_bias
    if is_plain:
        return *results, found.get("sinks")
    rest = [found.get(name) for name in tuple(OPTIONS)[2 : len(_ordered(options))]]
    return *results, *rest


class _Attention(torch.autograd.Function):
    """Each input costs torch time, so those that can have no gradient come as one.

    The bias has the position that it has in the operator.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        q, k, v, options, *_ = inputs
        outputs = _forward(q, k, v, options)
        _save(ctx, (q, k, v), options, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, gradients[0], gradients[1], is_plain=True)


def _splits(*inputs: Any) -> dict[int, Split]:
    shared = tuple(_POSITIONS[name] for name in ("q", "k", "v", "bias", "mask", "slopes"))
    heads_of_o = 2 if inputs[_POSITIONS["heads_last"]] else 1
    by_head = (i for i in (_POSITIONS["block_groups"], _POSITIONS["sinks"]) if i < len(inputs))
    splits = {1: Split((*shared, *by_head), (heads_of_o, 1))}
    if inputs[_POSITIONS["q_offsets"]] is None:
        splits[0] = Split(shared, (0, 0))
    return splits


def _backward_splits(*inputs: Any) -> dict[int, Split]:
    batch = _splits(*inputs[_BACKWARD_SHIFT:]).get(0)
    has_sinks = len(inputs) > _BACKWARD_SHIFT + _POSITIONS["sinks"]
    # The gradients of a bias and of sinks may be summed over the batch.
    if batch is None or inputs[_BACKWARD_SHIFT - 1] or has_sinks:
        return {}
    return {0: Split((0, 1, 2, 3, *(i + _BACKWARD_SHIFT for i in batch.inputs)), (0, 0, 0))}


def _flops(inputs: Sequence[Any], like_keys: int, like_values: int) -> int:
    """Of that many matrix products of each width. As in torch's count, masks save nothing."""
    q, k, v = inputs[:3]
    pairs = q.shape[0] * q.shape[2] * k.shape[2]
    offsets = inputs[_POSITIONS["q_offsets"]], inputs[_POSITIONS["k_offsets"]]
    if type(offsets[0]) is Tensor and not offsets[0].is_meta:
        lengths = (x.diff().tolist() for x in offsets)
        pairs = sum(queries * keys for queries, keys in zip(*lengths, strict=True))
    return 2 * pairs * q.shape[1] * (like_keys * k.shape[3] + like_values * v.shape[3])  # type: ignore[no-any-return]


def _inputs(has_sinks: bool) -> str:
    options = (f"{t} {name}" for name, t in OPTIONS.items() if has_sinks or name != "sinks")
    return ", ".join(["Tensor q, Tensor k, Tensor v", *options])


def _forward_operator(has_sinks: bool) -> Operator:
    return Operator(
        "attention",
        "attention_with_sinks" if has_sinks else "attention",
        f"({_inputs(has_sinks)}) -> (Tensor, Tensor)",
        lambda q, k, v, *options: _forward(q, k, v, _named(options)),
        Rules(
            empty=lambda q, k, v, heads_last, *_: _empty_outputs(q, v, heads_last),
            save=lambda ctx, inputs, outputs: _save(ctx, inputs[:3], _named(inputs[3:]), outputs),
            gradients=_gradients,
            splits=_splits,
            flops=lambda *inputs: _flops(inputs, 1, 1),
            seed=_POSITIONS["seed"],
            operands=3,
        ),
    )


def _backward_operator(has_sinks: bool) -> Operator:
    return Operator(
        "attention",
        "attention_with_sinks_backward" if has_sinks else "attention_backward",
        "(Tensor d_o, Tensor? d_lse, Tensor o, Tensor lse, bool of_bias, "
        f"{_inputs(has_sinks)}) -> Tensor[]",
        lambda d_o, d_lse, o, lse, of_bias, *inputs: _backward(
            (d_o, d_lse, o, lse), of_bias, inputs[:3], _named(inputs[3:])
        ),
        Rules(
            empty=lambda d_o, d_lse, o, lse, of_bias, *inputs: _empty_gradients(
                inputs[:3], _named(inputs[3:]), of_bias
            ),
            splits=_backward_splits,
            flops=lambda *inputs: _flops(inputs[_BACKWARD_SHIFT:], 3, 2),
            seed=_POSITIONS["seed"] + _BACKWARD_SHIFT,
        ),
    )


# Exported programs hold an operator's schema, so a new option takes a new operator.
_operators = _forward_operator(False), _forward_operator(True)
_backward_operators = _backward_operator(False), _backward_operator(True)


def run(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """`options` holds some of OPTIONS, in their types."""
    tensors = q, k, v, *[value for name, value in options.items() if OPTIONS[name] == "Tensor?"]
    if needs_operator(*tensors):
        o, lse = _operators[1 if "sinks" in options else 0](q, k, v, *_ordered(options))
    elif forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise no_forward_mode("attention")
    elif torch.is_grad_enabled():
        o, lse = _Attention.apply(q, k, v, options, *map(options.get, LEARNED))  # type: ignore[no-untyped-call]
    else:
        o, lse = _forward(q, k, v, options)
    return o, lse
