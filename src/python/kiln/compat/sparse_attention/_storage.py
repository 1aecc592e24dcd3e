"""A sparse matrix is stored as [batch, live blocks, block, block], by head, row and column."""

from torch import Tensor

from kiln import _core
from kiln._errors import ArgumentError
from kiln.torch._block_layout import Tables, live_blocks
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
