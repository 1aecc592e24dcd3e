"""Masks that keep only their function, and the tables of those that torch makes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torchs
from torch.nn.attention.flex_attention import BlockMask

import kiln
from kiln._errors import ArgumentError
from kiln._frameworks import describe
from kiln.torch._attend import with_rank
from kiln.torch._flex import arrays
from kiln.torch._flex.arithmetic import OPERATIONS, logical_and
from kiln.torch._flex.operands import Cell
from kiln.torch._flex.values import INDICES, Body, Scalar, Variable, position
from kiln.torch._functional import Functional
from kiln.torch._scalars import integer

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
# The counts and indices of the partial blocks, those of the full ones, and a block's two sizes.
Tables = tuple[Tensor, Tensor, Tensor | None, Tensor | None, int, int]

# torch's block size for a mask that hides nothing, whatever the lengths.
_UNBOUNDED = 1 << 30

_LISTED_BLOCKS = """
// Whether each block is in one of its row's two lists. Only the size of `like` matters.
kernel listed_blocks<I: i32 | i64>(
    like: I[columns], kv_num_blocks: I[batch, heads, rows], kv_indices: I[batch, heads, rows, most],
    full_kv_num_blocks: I[batch, heads, rows]?, full_kv_indices: I[batch, heads, rows, most_full]?,
    listed: out bool[batch, heads, rows, columns]) {
  each i in batch * heads * rows {
    let b, h, row = i / rows / heads, i / rows % heads, i % rows
    let mark = fn(counts, indices, room) {
      let count = min(i64(counts[b, h, row]), room)
      for j in 0..count { listed[b, h, row, indices[b, h, row, j]] = true }
    }
    for column in 0..columns { listed[b, h, row, column] = false }
    mark(kv_num_blocks, kv_indices, most)
    if present(full_kv_num_blocks) and present(full_kv_indices) {
      mark(full_kv_num_blocks, full_kv_indices, most_full)
    }
  }
}
"""


def _table(name: str) -> Any:
    return property(lambda self: getattr(self._with_tables(), name))


class FunctionMask(BlockMask):
    """A BlockMask whose tables torch works out when someone first asks. Kiln never does."""

    def __init__(
        self,
        mask_mod: MaskMod,
        shape: tuple[int, int, int, int],
        device: Any,
        block_size: tuple[int, int],
    ) -> None:
        self.mask_mod, self.seq_lengths, self.BLOCK_SIZE = mask_mod, shape[2:], block_size
        self._shape, self._device = shape, device
        self._tables: BlockMask | None = None

    kv_num_blocks, kv_indices = _table("kv_num_blocks"), _table("kv_indices")
    full_kv_num_blocks, full_kv_indices = _table("full_kv_num_blocks"), _table("full_kv_indices")
    q_num_blocks, q_indices = _table("q_num_blocks"), _table("q_indices")
    full_q_num_blocks, full_q_indices = _table("full_q_num_blocks"), _table("full_q_indices")
    from_kv_blocks = BlockMask.from_kv_blocks

    @property
    def shape(self) -> tuple[int, ...]:
        return *self._shape[:2], *self.seq_lengths

    def to(self, device: torch.device | str) -> BlockMask:
        return FunctionMask(self.mask_mod, self._shape, device, self.BLOCK_SIZE)

    def _with_tables(self) -> BlockMask:
        if self._tables is None:
            device = self._device or ("cuda" if torch.cuda.is_available() else "cpu")
            self._tables = torchs.create_block_mask(
                self.mask_mod, *self._shape, device, self.BLOCK_SIZE
            )
        return self._tables


def require_function(caller: str, name: str, value: object, *parameters: str) -> None:
    problem = None
    if inspect.isfunction(value):
        code = value.__code__
        least = code.co_argcount - len(value.__defaults__ or ())
        if not (least <= len(parameters) <= code.co_argcount or code.co_flags & inspect.CO_VARARGS):
            problem = f"{value.__name__} takes {code.co_argcount} arguments"
    elif not callable(value):
        problem = f"got {describe(value)}"
    if problem is not None:
        raise ArgumentError(
            f"{caller}: argument '{name}' must be a function of ({', '.join(parameters)}), "
            f"but {problem}"
        )


def require_mask_mod(caller: str, name: str, value: object) -> None:
    require_function(caller, name, value, "batch", "head", "query", "key")


def _size(name: str, value: object, least: int = 0) -> int:
    size = integer("create_block_mask", name, value)
    if size < least:
        raise ArgumentError(
            f"create_block_mask: argument '{name}' must be at least {least}, but got {size}"
        )
    return size


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
) -> BlockMask:
    """A BlockMask for `flex_attention`, which shows a key where `mask_mod` is true.

    It computes nothing: each call of `flex_attention` finds the tiles to skip by itself.
    """
    require_mask_mod("create_block_mask", "mask_mod", mask_mod)
    batch, heads = 1 if B is None else _size("B", B), 1 if H is None else _size("H", H)
    rows, columns = BLOCK_SIZE if isinstance(BLOCK_SIZE, tuple | list) else (BLOCK_SIZE, BLOCK_SIZE)
    shape = batch, heads, _size("Q_LEN", Q_LEN), _size("KV_LEN", KV_LEN)
    block_size = _size("BLOCK_SIZE", rows, 1), _size("BLOCK_SIZE", columns, 1)
    return FunctionMask(mask_mod, shape, device, block_size)


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    """A mask function that shows a key where all of `mask_mods` do."""
    for mask_mod in mask_mods:
        require_mask_mod("and_masks", "mask_mods", mask_mod)

    def and_mask(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        result = b.new_ones((), dtype=torch.bool)
        for mask_mod in mask_mods:
            result = result & mask_mod(b, h, q_idx, kv_idx)
        return result

    return and_mask


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    """A mask function that shows a key where any of `mask_mods` does."""
    for mask_mod in mask_mods:
        require_mask_mod("or_masks", "mask_mods", mask_mod)

    def or_mask(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        result = b.new_zeros((), dtype=torch.bool)
        for mask_mod in mask_mods:
            result = result | mask_mod(b, h, q_idx, kv_idx)
        return result

    return or_mask


def parts_of(mask: object, query: Tensor, key: Tensor) -> tuple[Any, Tables | None]:
    """A call's mask function, and the tables that may hide more than it does."""
    if mask is None:
        return None, None
    start = "flex_attention: argument 'block_mask'"
    if not isinstance(mask, BlockMask):
        raise ArgumentError(
            f"{start} must be a BlockMask, but got {describe(mask)}; make it with create_block_mask"
        )
    if getattr(mask.mask_mod, "__name__", "") == "_sliced_mask_mod_error":
        raise ArgumentError(
            f"{start} is a slice, which has no function; set its mask_mod, counting queries from "
            "the slice's first"
        )
    if mask.mask_mod is not None:
        require_mask_mod("flex_attention", "block_mask.mask_mod", mask.mask_mod)
    rows, columns = mask.BLOCK_SIZE
    is_function = isinstance(mask, FunctionMask)
    if rows == _UNBOUNDED and columns == _UNBOUNDED:
        return mask.mask_mod, None
    queries, keys = mask.shape[-2:]
    if queries != query.shape[2] or keys != key.shape[2]:
        raise ArgumentError(
            f"{start} was made for {queries} queries and {keys} keys, but there are "
            f"{query.shape[2]} and {key.shape[2]}"
        )
    if is_function:
        return mask.mask_mod, None
    if mask.kv_indices.device != query.device:
        raise ArgumentError(
            f"{start} is on {mask.kv_indices.device}, but 'query' on {query.device}"
        )
    if mask.kv_indices.shape[-2] * rows < query.shape[2]:
        raise ArgumentError(
            f"{start} lists blocks for {mask.kv_indices.shape[-2] * rows} queries, but there are "
            f"{query.shape[2]}"
        )
    partial = mask.kv_num_blocks, mask.kv_indices
    return mask.mask_mod, (*partial, mask.full_kv_num_blocks, mask.full_kv_indices, rows, columns)


@functools.cache
def _listing() -> Callable[..., list[Tensor]]:
    return Functional(kiln.parse(_LISTED_BLOCKS)).register("flex_attention", "listed_blocks")


def listed_blocks(tables: Tables, keys: int) -> Tensor:
    """A bool for each block. It is not kept, since the tables may change as any tensor may."""
    *lists, _, columns = tables
    dtype = tables[1].dtype
    ranked = [x if x is None else with_rank(x.to(dtype), 3 + i % 2) for i, x in enumerate(lists)]
    return _listing()(tables[1].new_empty((keys + columns - 1) // columns), *ranked)[0]


def and_listed(
    body: Body, mask: Cell, listed: Tensor, rows: int, columns: int, *counts: int
) -> Scalar:
    """Whether the mask shows a position, and its block is listed."""
    batch, head, query, key = map(position, INDICES, counts)
    remainder, floor_divide = OPERATIONS["remainder"], OPERATIONS["floor_divide"]
    heads = listed.shape[1]
    subscript = [
        remainder(body, batch, Variable(listed.shape[0])),
        # Heads that share a table share the work of finding their tiles.
        position("0", 1) if heads == 1 else remainder(body, head, Variable(heads)),
        floor_divide(body, query, int(rows)),
        floor_divide(body, key, int(columns)),
    ]
    return logical_and(
        body, mask.value, arrays.index(body, arrays.captured(body, listed), subscript)
    )
