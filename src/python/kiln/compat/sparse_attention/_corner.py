"""The top left corner of a layout that may change, as a BlockLayout."""

from typing import Any

import torch
from torch import Tensor

from kiln.compat.sparse_attention._watched import derived
from kiln.torch import BlockLayout
from kiln.torch._operator import Operator, Rules, needs_operator_untouched

# The size of a group's record in the table of groups.
_RECORD = 12


def _prepared(caller: str, layout: Tensor, blocks: int, block: int) -> BlockLayout:
    return derived(
        caller,
        layout,
        (BlockLayout, blocks, block),
        lambda live: BlockLayout(live[..., :blocks, :blocks], block),
    )


def _heads(layout: Tensor) -> int:
    return layout.shape[0] if layout.ndim == 3 else 1


def _current_tables(
    layout: Tensor, caller: str, blocks: int, block: int, like: Tensor
) -> tuple[Tensor, Tensor]:
    groups, units = _prepared(caller, layout, blocks, block)._tables.on(like.device)
    # Copies, since a compiled graph may reuse the memory of an operator's outputs.
    groups = groups.expand(-1, _heads(layout), -1, -1)
    return groups.clone(memory_format=torch.contiguous_format), units.clone()


def _unknown_size(like: Any) -> Any:
    # get_ctx().new_dynamic_size() would break the graph, unless fullgraph=True.
    shapes = getattr(getattr(like, "fake_mode", None), "shape_env", None)
    if shapes is None:
        return 1
    size = shapes.create_unbacked_symint()
    torch.fx.experimental.symbolic_shapes._constrain_range_for_size(size, min=1)
    return size


def _empty_tables(
    layout: Tensor, caller: str, blocks: int, block: int, like: Tensor
) -> tuple[Tensor, ...]:
    shapes = (2, _heads(layout), _unknown_size(like), _RECORD), (_unknown_size(like),)
    return tuple(like.new_empty(shape, dtype=torch.int32) for shape in shapes)


_tables_operator = Operator(
    "a sparse layout",
    "attention_tables",
    "(Tensor layout, str caller, SymInt blocks, int block, Tensor like) -> (Tensor, Tensor)",
    _current_tables,
    Rules(empty=_empty_tables, reads_on_host=True),
)


class _TracedCorner(BlockLayout):
    """Its tables come from an operator, so that a graph reads the layout each time it runs."""

    def __init__(self, caller: str, layout: Tensor, blocks: int, block: int) -> None:
        self._caller, self._layout, self._block = caller, layout, block
        self._heads, self._rows, self._columns = _heads(layout), blocks, blocks

    def _tables_on(self, device: torch.device) -> Any:
        # torch.jit.trace cannot record a device.
        like = torch.empty(0, device=device)
        return _tables_operator(self._layout, self._caller, self._rows, self._block, like)


def corner_of(caller: str, layout: Tensor, blocks: int, block: int) -> BlockLayout | Tensor:
    """Where torch.func allows no size that depends on data, it is a mask of tokens instead."""
    if not needs_operator_untouched(layout):
        return _prepared(caller, layout, blocks, block)
    if torch._C._are_functorch_transforms_active() and (
        torch.compiler.is_compiling() or torch._C._functorch.is_batchedtensor(layout)
    ):
        live = layout[..., :blocks, :blocks].bool()
        return live.repeat_interleave(block, -2).repeat_interleave(block, -1)
    return _TracedCorner(caller, layout, blocks, block)
