"""A sparse matrix is stored as [batch, live blocks, block, block], by head, row and column."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kiln import _core
from kiln._errors import ArgumentError
from kiln.compat.sparse_attention._watched import derived
from kiln.torch._block_layout import Tables, live_blocks
from kiln.torch._operator import Operator, Rules, needs_operator_untouched
from kiln.torch._scalars import integer


class Storage:
    def __init__(self, caller: str, layout: Tensor, block: int) -> None:
        self._caller = caller
        self._live = live_blocks(caller, layout)
        self.block = integer(caller, "block", block)
        by_rows, by_columns = (
            _core.tables_for_stored_blocks(self._live.__dlpack__(), self.block, transposed)
            for transposed in (False, True)
        )
        self.tables = Tables([*by_rows, *by_columns])
        self.stored = by_rows[1][0][0]
        self.heads = self._live.shape[0] if self._live.ndim == 3 else 1
        self.rows, self.columns = (blocks * self.block for blocks in self._live.shape[-2:])

    def __reduce__(self) -> tuple[object, ...]:
        return Storage, (self._caller, self._live, self.block)

    def sizes(self) -> list[int]:
        return [self.stored, self.heads, self.rows, self.columns]

    def require_shape(self, name: str, tensor: Tensor, *sizes: int | None) -> None:
        """`sizes` are those of the axes after the batch, with None for any."""
        if tensor.ndim != 4 or any(
            size is not None and size != actual
            for size, actual in zip(sizes, tensor.shape[1:], strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in sizes)
            raise ArgumentError(
                f"{self._caller}: for this layout, argument '{name}' must be [batch, {wanted}], "
                f"but has shape {list(tensor.shape)}"
            )

    def require_sparse(self, name: str, tensor: Tensor) -> None:
        self.require_shape(name, tensor, self.stored, self.block, self.block)


def _storage_of(caller: str, layout: Tensor, block: int) -> Storage:
    return derived(caller, layout, (caller, block), lambda live: Storage(caller, live, block))


def _current_tables(
    layout: Tensor, caller: str, block: int, sizes: list[int], like: Tensor
) -> list[Tensor]:
    storage = _storage_of(caller, layout, block)
    if storage.sizes() != sizes:
        raise ArgumentError(
            f"{caller}: the layout's live blocks, heads, rows and columns have changed from "
            f"{sizes} to {storage.sizes()}, and a traced shape cannot follow; make one ordinary "
            "call, and trace it again"
        )
    # A compiled graph may reuse the memory of an operator's outputs.
    return [table.clone() for table in storage.tables.on(like.device)]


def _empty_tables(
    layout: Tensor, caller: str, block: int, sizes: list[int], like: Tensor
) -> list[Tensor]:
    stored, heads, rows, columns = sizes
    shapes = (heads, rows // block + 1), (stored, 4), (heads, columns // block + 1), (stored, 4)
    return [like.new_empty(shape, dtype=torch.int32) for shape in shapes]


_tables_operator = Operator(
    "a sparse layout",
    "sparse_tables",
    "(Tensor layout, str caller, int block, int[] sizes, Tensor like) -> Tensor[]",
    _current_tables,
    Rules(empty=_empty_tables, reads_on_host=True),
)


def _as_tensor(caller: str, layout: Any) -> Tensor:
    """It shares an array's memory if it can, so that it follows the array."""
    if isinstance(layout, Tensor):
        return layout
    is_writable = getattr(getattr(layout, "flags", None), "writeable", False)
    if is_writable and min(layout.strides, default=0) >= 0:
        return torch.from_numpy(layout)
    return live_blocks(caller, layout)


class SparseOperation:
    """What MatMul and Softmax share. Each call follows `layout` and `block` as they then are."""

    bench = False

    def __init__(self, caller: str, layout: Tensor, block: int, bench: bool) -> None:
        self.layout = _as_tensor(caller, layout)
        self.block, self.bench = integer(caller, "block", block), bool(bench)
        if needs_operator_untouched(self.layout):
            self._storage = Storage(caller, self.layout, self.block)
        else:
            self._storage = _storage_of(caller, self.layout, self.block)

    def _tables(self, caller: str, device: torch.device) -> Sequence[Tensor]:
        """`starts` and `blocks` by rows, and then by columns. `_storage` then describes them."""
        layout = _as_tensor(caller, self.layout)
        if needs_operator_untouched(layout):
            # torch.jit.trace cannot record a device.
            like = torch.empty(0, device=device)
            tables: list[Tensor] = _tables_operator(
                layout, caller, self.block, self._storage.sizes(), like
            )
            return tables
        self._storage = _storage_of(caller, layout, self.block)
        return self._storage.tables.on(device)


def timed(device: torch.device, call: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """The result, and how many seconds it took."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    return call(), now() - start
