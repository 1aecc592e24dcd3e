"""A block-sparse layout, as the tables that kernels read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from kiln import _core
from kiln._errors import ArgumentError
from kiln._frameworks import describe
from kiln.torch._scalars import integer


@contextmanager
def _lasting_tensors() -> Iterator[None]:
    """Makes tensors that can outlive the caller's mode.

    Those of inference mode cannot be saved for a backward pass, and those of a torch.func transform
    or of a fake mode have no memory of their own.
    """
    with torch.inference_mode(False), torch._C._DisableFuncTorch(), _disable_current_modes():
        yield


def live_blocks(caller: str, layout: Any) -> Tensor:
    """A copy of a torch or NumPy layout, on the CPU."""
    if not hasattr(layout, "__dlpack__"):
        raise ArgumentError(
            f"{caller}: argument 'layout' must be a tensor of 0 and 1, but got {describe(layout)}"
        )
    with _lasting_tensors():
        if not isinstance(layout, Tensor):
            # torch takes no negative strides, which a flipped array has.
            return torch.tensor(layout.copy(), device="cpu")
        return layout.detach().to("cpu", copy=True)


class Tables:
    """int32 tensors that go to each device once."""

    def __init__(self, tables: Iterable[tuple[list[int], bytearray]]) -> None:
        with _lasting_tensors():
            self._host = tuple(
                torch.frombuffer(values, dtype=torch.int32).view(shape).clone()
                if values
                else torch.empty(shape, dtype=torch.int32, device="cpu")
                for shape, values in tables
            )
        self._copies: dict[torch.device, tuple[Tensor, ...]] = {}

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        if device.type == "cpu":
            return self._host
        if device not in self._copies:
            if torch.compiler.is_compiling():
                return tuple(table.to(device) for table in self._host)
            with _lasting_tensors():
                copies = tuple(table.to(device) for table in self._host)
            device = copies[0].device
            self._copies[device] = copies
        return self._copies[device]


class BlockLayout:
    """Which blocks of keys each block of queries sees. Make it once, and reuse it.

    `layout` holds 0 and 1, as [rows, columns] or [heads, rows, columns], and `block` is 16, 32, 64
    or 128 tokens. This is a copy, which nothing changes. It goes at once to the device of
    `layout`, and to others on first use.
    """

    __module__ = "kiln.torch"

    def __init__(self, layout: Tensor, block: int) -> None:
        live = live_blocks("BlockLayout", layout)
        self._block = integer("BlockLayout", "block", block)
        self._tables = Tables(_core.tables_for_attention(live.__dlpack__(), self._block))
        with _lasting_tensors():
            self._live = live.bool().view(-1, *live.shape[-2:])
        self._heads, self._rows, self._columns = self._live.shape
        if isinstance(layout, Tensor):
            self._tables.on(layout.device)

    def __repr__(self) -> str:
        return (
            f"<BlockLayout of {self._heads} x {self._rows} x {self._columns} blocks of "
            f"{self._block}, {int(self._live.sum())} live>"
        )

    # The tables may change between versions, so a pickle holds only the layout.
    def __reduce__(self) -> tuple[Any, ...]:
        return BlockLayout, (self._live, self._block)

    # Layout::require_fits, in Python because under torch.compile the sizes are symbols.
    def _tables_for(self, caller: str, q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
        if self._heads != 1 and self._heads != q.shape[1] and self._heads != k.shape[1]:
            raise ArgumentError(
                f"{caller}: the layout is for {self._heads} heads, "
                f"but 'q' has {q.shape[1]} and 'k' has {k.shape[1]}"
            )
        block = self._block
        for blocks, length, what in (
            (self._rows, q.shape[2], "queries"),
            (self._columns, k.shape[2], "keys"),
        ):
            if not (blocks - 1) * block < length <= blocks * block:
                raise ArgumentError(
                    f"{caller}: the layout is for {blocks * block} {what}, in {blocks} blocks of "
                    f"{block}, but there are {length}"
                )
        return self._tables_on(q.device)

    def _tables_on(self, device: torch.device) -> tuple[Tensor, ...]:
        return self._tables.on(device)
