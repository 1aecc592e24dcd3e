"""Two products, a b^T into blocks and blocks times b, make every mode and every gradient."""

from typing import Any

from torch import Tensor

import kiln
from kiln._errors import ArgumentError
from kiln.compat.sparse_attention._storage import SparseOperation, timed
from kiln.torch._attend import require_tensor, with_rank
from kiln.torch._batching import Split
from kiln.torch._operator import Operator, Rules, autocast


def _with_dense_rows(x: Tensor) -> Tensor:
    """A copy costs less than reading a matrix an element at a time, once for each block."""
    return x if x.stride(3) == 1 else x.contiguous()


# `tables` are a layout's `starts` and `blocks` by rows, and then by columns.
def _empty_blocks(a: Tensor, b: Tensor, tables: list[Tensor], block: int) -> Tensor:
    return a.new_empty((a.shape[0], tables[1].shape[0], block, block))


def _empty_matrix(a: Tensor, b: Tensor, tables: list[Tensor], transposed: bool) -> Tensor:
    rows = (tables[2 if transposed else 0].shape[1] - 1) * a.shape[3]
    return b.new_empty((*b.shape[:2], rows, b.shape[3]))


def _run_sdd(a: Tensor, b: Tensor, tables: list[Tensor], block: int) -> Tensor:
    c = _empty_blocks(a, b, tables, block)
    kiln.kernel("sparse_sdd")(_with_dense_rows(a), _with_dense_rows(b), c, tables[1])
    return c


def _run_dsd(a: Tensor, b: Tensor, tables: list[Tensor], transposed: bool) -> Tensor:
    c = _empty_matrix(a, b, tables, transposed)
    lines = tables[2:] if transposed else tables[:2]
    kiln.kernel("sparse_dsd")(_with_dense_rows(a), _with_dense_rows(b), c, *lines, transposed)
    return c


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], *inputs[2])
    ctx.option = inputs[3]


def _sdd_gradients(ctx: Any, d_c: Tensor) -> tuple[Any, ...]:
    a, b, *tables = ctx.saved_tensors
    d_a = _dsd(d_c, b, tables, False) if ctx.needs_input_grad[0] else None
    d_b = _dsd(d_c, a, tables, True) if ctx.needs_input_grad[1] else None
    return d_a, d_b


def _dsd_gradients(ctx: Any, d_c: Tensor) -> tuple[Any, ...]:
    a, b, *tables = ctx.saved_tensors
    factors = (b, d_c) if ctx.option else (d_c, b)
    d_a = _sdd(*factors, tables, a.shape[3]) if ctx.needs_input_grad[0] else None
    d_b = _dsd(a, d_c, tables, not ctx.option) if ctx.needs_input_grad[1] else None
    return d_a, d_b


def _splits(*inputs: Any) -> dict[int, Split]:
    return {0: Split((0, 1), (0,))}


_sdd = Operator(
    "MatMul",
    "sparse_sdd",
    "(Tensor a, Tensor b, Tensor[] tables, SymInt block) -> Tensor",
    _run_sdd,
    Rules(
        empty=_empty_blocks,
        save=_save,
        gradients=_sdd_gradients,
        splits=_splits,
        flops=lambda a, b, tables, block: 2 * len(a) * len(tables[1]) * block**2 * a.shape[3],
        operands=2,
    ),
)
_dsd = Operator(
    "MatMul",
    "sparse_dsd",
    "(Tensor a, Tensor b, Tensor[] tables, bool transposed) -> Tensor",
    _run_dsd,
    Rules(
        empty=_empty_matrix,
        save=_save,
        gradients=_dsd_gradients,
        splits=_splits,
        flops=lambda a, b, *_: 2 * a.numel() * b.shape[3],
        operands=2,
    ),
)


class MatMul(SparseOperation):
    """op(a) op(b). The letters of `mode` say which of the result, `a` and `b` is sparse.

    Dense operands are [batch, heads, rows, columns]. `layout` describes the sparse one before it is
    transposed. With `bench`, a call waits for its result and leaves its seconds in `time_c`.
    """

    time_c: float | None = None

    def __init__(
        self,
        layout: Tensor,
        block: int,
        mode: str,
        trans_a: bool = False,
        trans_b: bool = False,
        bench: bool = False,
    ) -> None:
        if mode not in ("sdd", "dsd", "dds"):
            raise ArgumentError(
                f'MatMul: argument \'mode\' must be "sdd", "dsd" or "dds", but got {mode!r}'
            )
        super().__init__("MatMul", layout, block, bench)
        self.mode, self.trans_a, self.trans_b = mode, bool(trans_a), bool(trans_b)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        require_tensor("MatMul", "a", a)
        require_tensor("MatMul", "b", b)
        rank = max(a.ndim, b.ndim)
        a, b = (with_rank(x, 4) for x in autocast(a, b))
        tables = list(self._tables("MatMul", a.device))
        self._check(a, b)
        batch = b.shape[0] if a.shape[0] == 1 else a.shape[0]
        a, b = a.expand(batch, -1, -1, -1), b.expand(batch, -1, -1, -1)
        if self.bench:
            c, self.time_c = timed(a.device, lambda: self._product(a, b, tables))
        else:
            c = self._product(a, b, tables)
        for _ in range(4 - rank):
            c = c.squeeze(0)
        return c

    def _product(self, a: Tensor, b: Tensor, tables: list[Tensor]) -> Any:
        if self.mode == "sdd":
            a, b = a.mT if self.trans_a else a, b if self.trans_b else b.mT
            return _sdd(a, b, tables, self.block)
        if self.mode == "dsd":
            b = b.mT if self.trans_b else b
            return _dsd(a, b, tables, self.trans_a)
        a = a if self.trans_a else a.mT
        return _dsd(b, a, tables, not self.trans_b).mT.contiguous()

    def _check(self, a: Tensor, b: Tensor) -> None:
        storage = self._storage

        def require_dense(name: str, x: Tensor, *sizes: Any) -> None:
            is_transposed = self.trans_a if name == "a" else self.trans_b
            storage.require_shape(
                name, x, storage.heads, *(sizes[::-1] if is_transposed else sizes)
            )

        if self.mode == "sdd":
            require_dense("a", a, storage.rows, None)
            require_dense("b", b, a.shape[2 if self.trans_a else 3], storage.columns)
        elif self.mode == "dsd":
            storage.require_sparse("a", a)
            require_dense("b", b, storage.rows if self.trans_a else storage.columns, None)
        else:
            require_dense("a", a, None, storage.columns if self.trans_b else storage.rows)
            storage.require_sparse("b", b)
        if a.shape[0] != b.shape[0] and a.shape[0] != 1 and b.shape[0] != 1:
            raise ArgumentError(f"MatMul: 'a' has a batch of {a.shape[0]}, but 'b' of {b.shape[0]}")
        if a.dtype != b.dtype or a.device != b.device:
            raise ArgumentError(
                f"MatMul: 'a' is {a.dtype} on {a.device}, but 'b' is {b.dtype} on {b.device}"
            )
