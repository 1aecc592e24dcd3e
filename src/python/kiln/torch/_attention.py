from typing import Any, Literal, TypedDict, overload

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from kiln._errors import ArgumentError
from kiln._frameworks import describe
from kiln.torch._attend import attend_for, dropout_of, require_tensor
from kiln.torch._attention_operator import Origin
from kiln.torch._block_layout import BlockLayout
from kiln.torch._fp8_attention import Descale, Descales, attend_in_fp8, is_fp8
from kiln.torch._memo import front_end

Causal = bool | Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]


class _Options(TypedDict, total=False):
    bias: Tensor | None
    mask: Tensor | None
    causal: Causal
    scale: float | None
    alibi_slopes: Tensor | None
    window: Window | None
    softcap: float | None
    sinks: Tensor | None
    block_layout: BlockLayout | None
    dropout: float
    deterministic: bool
    q_descale: Descale
    k_descale: Descale
    v_descale: Descale


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    causal: Causal = False,
    scale: float | None = None,
    alibi_slopes: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    block_layout: BlockLayout | None = None,
    dropout: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    sinks: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * q k^T + bias) v, on tensors that are [batch, heads, length, dim].

    `k` and `v` may have fewer heads than `q`. `bias` is added to the scores, and `mask` keeps those
    where it is True; both broadcast. With unequal lengths, `causal` must name its corner:
    "top_left" or "bottom_right". `window` is how many keys a query sees before and after its own
    position, with None for no limit. `block_layout` names the only blocks to compute. A query that
    sees no key gets 0. `deterministic` makes the gradients repeat to the bit. `sinks` has a logit
    for each head, which joins the softmax's denominator and has no value. With `k` and `v` in FP8,
    each tensor stands for itself times its descale, which broadcasts to [batch, KV heads].
    """
    options = causal, scale, window, softcap, block_layout, dropout, deterministic
    arguments = q, k, v, bias, sinks, mask, alibi_slopes, options
    if q_descale is not None or k_descale is not None or v_descale is not None:
        results = _checked(None, arguments, Descales(q_descale, k_descale, v_descale))
    else:
        results = _checked(None, arguments) if is_dynamo_compiling() else _known(*arguments)
    return results if return_lse else results[0]


def _anew(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _checked((_known, arguments), arguments)


_known = front_end(_anew)


def _checked(
    origin: Origin | None, arguments: tuple[Any, ...], descales: Descales | None = None
) -> tuple[Tensor, Tensor]:
    q, k, v, bias, sinks, mask, alibi_slopes, rest = arguments
    causal, scale, window, softcap, block_layout, dropout, deterministic = rest
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_tensor("attention", name, tensor, "batch", "heads", "length", "dim")
    if causal not in (False, True, "top_left", "bottom_right"):
        raise ArgumentError(
            'attention: argument \'causal\' must be a bool, "top_left" or "bottom_right", '
            f"but got {causal!r}"
        )
    if not isinstance(causal, str) and causal and q.shape[2] != k.shape[2]:
        raise ArgumentError(
            f"attention: causal=True is ambiguous for {q.shape[2]} queries and {k.shape[2]} keys; "
            'pass "bottom_right" if the queries are the last tokens, or "top_left" if the first'
        )
    if window is not None and (not isinstance(window, tuple | list) or len(window) != 2):
        raise ArgumentError(
            f"attention: argument 'window' must be a pair (before, after), but got {window!r}"
        )
    before, after = window or (None, None)
    groups = units = None
    if block_layout is not None:
        if not isinstance(block_layout, BlockLayout):
            raise ArgumentError(
                f"attention: argument 'block_layout' must be a BlockLayout, but got "
                f"{describe(block_layout)}; make it with kiln.torch.BlockLayout(layout, block)"
            )
        groups, units = block_layout._tables_for("attention", q, k)
        if groups.shape[1] > k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0:
            # In the kernel, the heads that share keys share a layout.
            k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    options = {
        "bias": bias,
        "sinks": sinks,
        "mask": mask,
        "slopes": alibi_slopes,
        "scale": scale,
        "softcap": softcap,
        "window_left": before,
        "window_right": after,
        "causal": causal,
        "top_left": causal == "top_left",
        "block_groups": groups,
        "block_units": units,
        "dropout": dropout_of("attention", "dropout", dropout),
        "deterministic": deterministic,
    }
    if descales is not None or is_fp8(k):
        return attend_in_fp8("attention", (q, k, v), descales or Descales(), options)
    return attend_for(origin, "attention", q, k, v, options)
