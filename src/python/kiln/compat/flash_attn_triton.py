"""flash-attention's Triton functions. They take a bias, and `causal` aligns to the top left."""

from torch import Tensor

from kiln.compat import _layouts
from kiln.torch import _attend

__all__ = ["flash_attn_func", "flash_attn_kvpacked_func", "flash_attn_qkvpacked_func"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    """q, k, v and the result are [batch, length, heads, dim]. A scale of 0 means the default."""
    q, k, v = _layouts.heads_first("flash_attn_func", _layouts.BATCHED, q=q, k=k, v=v)
    o, _ = _attend.attend(
        "flash_attn_func",
        q,
        k,
        v,
        heads_last=True,
        bias=bias,
        scale=softmax_scale or None,
        causal=causal,
        top_left=True,
    )
    return o


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    """kv is [batch, length, 2, heads, dim]."""
    k, v = _layouts.unpacked("flash_attn_kvpacked_func", _layouts.BATCHED, "kv", kv)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    """qkv is [batch, length, 3, heads, dim]."""
    q, k, v = _layouts.unpacked("flash_attn_qkvpacked_func", _layouts.BATCHED, "qkv", qkv)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)
