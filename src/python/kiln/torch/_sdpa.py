import math

import torch
from torch import Tensor

from kiln._errors import ArgumentError
from kiln.torch._attend import attend, autocast, dropout_of, require_tensor, with_rank

_NAME = "scaled_dot_product_attention"


def _one_batch_axis(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if tensor.shape[:-3] == batch and len(batch) == 1:
        return tensor
    return tensor.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *tensor.shape[-3:])


def _common_batch(*tensors: Tensor) -> tuple[int, ...]:
    shapes = [tuple(tensor.shape[:-3]) for tensor in tensors]
    # torch.compile cannot trace next() with a default in torch 2.5.
    batch = tuple([*(n for n in sizes if n != 1), 1][0] for sizes in zip(*shapes, strict=True))
    if any(n != 1 and n != size for shape in shapes for n, size in zip(shape, batch, strict=True)):
        raise ArgumentError(f"{_NAME}: the batch sizes {shapes} do not broadcast")
    return batch


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function of this name. `is_causal` aligns to the top left."""
    dropout = dropout_of(_NAME, "dropout_p", dropout_p)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_tensor(_NAME, name, tensor)
        if tensor.ndim < 2:
            require_tensor(_NAME, name, tensor, "...", "length", "dim")
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (with_rank(autocast(tensor), max(rank, 4)) for tensor in (query, key, value))
    batch = _common_batch(q, k, v)
    q, k, v = (_one_batch_axis(tensor, batch) for tensor in (q, k, v))
    if q.shape[1] == 1 and k.shape[1] != 1:
        q = q.expand(-1, k.shape[1], -1, -1)
    if not enable_gqa and k.shape[1] != 1 and k.shape[1] != q.shape[1]:
        raise ArgumentError(
            f"{_NAME}: 'query' has {q.shape[1]} heads, but 'key' has {k.shape[1]}; "
            "pass enable_gqa=True to share them"
        )

    masks = {}
    if attn_mask is not None:
        require_tensor(_NAME, "attn_mask", attn_mask)
        if len(batch) > 1:
            attn_mask = with_rank(attn_mask, rank)
            is_shared = math.prod(attn_mask.shape[:-3]) == 1
            attn_mask = _one_batch_axis(attn_mask, attn_mask.shape[:-3] if is_shared else batch)
        masks["mask" if attn_mask.dtype == torch.bool else "bias"] = attn_mask
    # As from torch's fused kernels, the result is laid out as the query is, which spares a copy.
    heads_last = q.stride(1) < q.stride(2)
    options = {"scale": scale, "dropout": dropout, "causal": is_causal, "top_left": True}
    o, _ = attend(_NAME, q, k, v, heads_last=heads_last, **options, **masks)
    if heads_last:
        o = o.transpose(1, 2)
    return o if rank == 4 else o.view((*batch, *o.shape[1:])[-rank:])
