from typing import Any

import torch
from torch import Tensor

import kiln
from kiln.compat.sparse_attention._masks import Masks, bias_and_mask
from kiln.compat.sparse_attention._storage import SparseOperation, timed
from kiln.torch._attend import refuse_gradient, require_tensor
from kiln.torch._batching import Split
from kiln.torch._operator import Operator, Rules
from kiln.torch._scalars import real


def _empty_result(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _run_forward(x: Tensor, *others: Any) -> Tensor:
    y = _empty_result(x)
    kiln.kernel("sparse_softmax")(x, y, *others)
    return y


def _run_backward(y: Tensor, d_y: Tensor, starts: Tensor, blocks: Tensor, scale: float) -> Tensor:
    d_x = _empty_result(y)
    kiln.kernel("sparse_softmax_backward")(y, d_y.contiguous(), d_x, starts, blocks, scale)
    return d_x


def _summed_into(stored: Tensor, blocks: Tensor, shape: list[int]) -> Tensor:
    """Each stored block, added at its place in a dense tensor whose axes of size 1 repeat."""
    block = stored.shape[3]
    batch, heads, rows, columns = shape
    height, width = min(rows, block), min(columns, block)
    parts = stored.float().sum_to_size(batch, stored.shape[1], height, width)
    dense = parts.new_zeros((heads, rows // height, columns // width, batch, height, width))
    places = [blocks[:, axis + 1] % dense.shape[axis] for axis in range(3)]
    dense = dense.index_put(places, parts.transpose(0, 1), accumulate=True)
    return dense.permute(3, 0, 1, 4, 2, 5).contiguous().view(shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, starts, blocks, ctx.scale, bias, _ = inputs
    ctx.save_for_backward(output, starts, blocks)
    ctx.bias_shape = None if bias is None else bias.shape


def _gradients(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    y, starts, blocks = ctx.saved_tensors
    d_x = _backward(y, d_y, starts, blocks, ctx.scale) if ctx.needs_input_grad[0] else None
    d_bias = None
    if ctx.needs_input_grad[4]:
        d_bias = _bias_backward(_backward(y, d_y, starts, blocks, 1.0), blocks, ctx.bias_shape)
    return d_x, None, None, None, d_bias


_softmax = Operator(
    "Softmax",
    "sparse_softmax",
    "(Tensor x, Tensor starts, Tensor blocks, float scale, Tensor? bias, Tensor? mask) -> Tensor",
    _run_forward,
    Rules(
        empty=_empty_result,
        save=_save,
        gradients=_gradients,
        splits=lambda *_: {0: Split((0, 4, 5), (0,))},
    ),
)
_backward = Operator(
    "Softmax",
    "sparse_softmax_backward",
    "(Tensor y, Tensor d_y, Tensor starts, Tensor blocks, float scale) -> Tensor",
    _run_backward,
    Rules(empty=_empty_result, splits=lambda *_: {0: Split((0, 1), (0,))}),
)
_bias_backward = Operator(
    "Softmax",
    "sparse_softmax_bias_backward",
    "(Tensor stored, Tensor blocks, SymInt[] shape) -> Tensor",
    _summed_into,
    Rules(empty=lambda stored, blocks, shape: stored.new_empty(shape, dtype=torch.float32)),
)


class Softmax(SparseOperation):
    """The softmax over each row of a sparse matrix, as a new tensor.

    With `bench`, a call waits for its result and leaves its seconds in `time_y`.
    """

    time_y: float | None = None

    def __init__(self, layout: Tensor, block: int, bench: bool = False) -> None:
        super().__init__("Softmax", layout, block, bench)

    @property
    def num_blocks(self) -> int:
        self._tables("Softmax", torch.device("cpu"))
        return self._storage.stored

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
        require_tensor("Softmax", "x", x)
        starts, blocks = self._tables("Softmax", x.device)[:2]
        storage = self._storage
        storage.require_sparse("x", x)
        refuse_gradient("Softmax", "scale", scale)
        masks = Masks(rpe, key_padding_mask, attn_mask, key_padding_mask_mode, attn_mask_mode)
        shape = (x.shape[0], storage.heads, storage.rows, storage.columns)
        bias, mask = bias_and_mask("Softmax", masks, shape)
        inputs = x, starts, blocks, real("Softmax", "scale", scale), bias, mask
        if self.bench:
            y, self.time_y = timed(x.device, lambda: _softmax(*inputs))
        else:
            y = _softmax(*inputs)
        return y
