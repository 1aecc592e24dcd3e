from typing import Any

import torch
from torch import Tensor

import kiln
from kiln.compat.sparse_attention._masks import Masks, bias_and_mask
from kiln.compat.sparse_attention._storage import Storage
from kiln.torch._attend import refuse_gradient, require_tensor
from kiln.torch._derivatives import call_operator
from kiln.torch._scalars import real


def _empty_result(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("kiln::sparse_softmax", mutates_args=())
def _softmax(
    x: Tensor,
    starts: Tensor,
    blocks: Tensor,
    scale: float,
    bias: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    y = _empty_result(x)
    with torch.no_grad():
        kiln.kernel("sparse_softmax")(x, y, starts, blocks, scale, bias, mask)
    return y


@torch.library.custom_op("kiln::sparse_softmax_backward", mutates_args=())
def _backward(y: Tensor, d_y: Tensor, starts: Tensor, blocks: Tensor, scale: float) -> Tensor:
    d_x = _empty_result(y)
    with torch.no_grad():
        kiln.kernel("sparse_softmax_backward")(y, d_y.contiguous(), d_x, starts, blocks, scale)
    return d_x


def _summed_into(shape: torch.Size, stored: Tensor, blocks: Tensor) -> Tensor:
    """Each stored block, added at its place in a dense tensor whose axes of size 1 repeat."""
    block = stored.shape[3]
    batch, heads, rows, columns = shape
    height, width = min(rows, block), min(columns, block)
    parts = stored.float().sum_to_size(batch, stored.shape[1], height, width)
    dense = parts.new_zeros((heads, rows // height, columns // width, batch, height, width))
    places = [blocks[:, axis + 1] % dense.shape[axis] for axis in range(3)]
    dense = dense.index_put(places, parts.transpose(0, 1), accumulate=True)
    return dense.permute(3, 0, 1, 4, 2, 5).reshape(shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, starts, blocks, ctx.scale, bias, _ = inputs
    ctx.save_for_backward(output, starts, blocks)
    ctx.bias_shape = None if bias is None else bias.shape


def _gradients(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    y, starts, blocks = ctx.saved_tensors
    d_x = _backward(y, d_y, starts, blocks, ctx.scale) if ctx.needs_input_grad[0] else None
    d_bias = None
    if ctx.needs_input_grad[4]:
        d_bias = _summed_into(ctx.bias_shape, _backward(y, d_y, starts, blocks, 1.0), blocks)
    return d_x, None, None, None, d_bias, None


_softmax.register_fake(_empty_result)
_softmax.register_autograd(_gradients, setup_context=_save)
_backward.register_fake(_empty_result)


class Softmax:
    """The softmax over each row of a sparse matrix, as a new tensor. `bench` is ignored."""

    def __init__(self, layout: Tensor, block: int, bench: bool = False) -> None:
        self._storage = Storage("Softmax", layout, block)
        self.layout, self.block, self.num_blocks = layout, self._storage.block, self._storage.stored

    def __call__(
        self,
        x: Tensor,
        scale: float = 1.0,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "add",
    ) -> Tensor:
        """`rpe` and the masks are dense, and added to `scale * x`."""
        storage = self._storage
        require_tensor("Softmax", "x", x)
        storage.require_sparse("x", x)
        refuse_gradient("Softmax", "scale", scale)
        masks = Masks(rpe, key_padding_mask, attn_mask, key_padding_mask_mode, attn_mask_mode)
        shape = (x.shape[0], storage.heads, storage.rows, storage.columns)
        bias, mask = bias_and_mask("Softmax", masks, shape)
        starts, blocks = storage.tables.on(x.device)[:2]
        scale = real("Softmax", "scale", scale)
        y: Tensor = call_operator("Softmax", _softmax, x, starts, blocks, scale, bias, mask)
        return y
