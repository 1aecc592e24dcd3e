"""The sparsity configs. Their rules are in C++, in kiln/sparse.hpp."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from kiln._core import SparseRule
from kiln._errors import ArgumentError
from kiln.torch._scalars import integer

# What DeepSpeed's make_layout calls, and a subclass may therefore have replaced.
_DEEPSPEEDS_STEPS = (
    "set_global_layout",
    "set_global_layout_itc",
    "set_local_layout",
    "set_random_layout",
    "set_sliding_window_layout",
)


def _sample(size: int, count: int) -> list[int]:
    """DeepSpeed's very calls, so that `random.seed` gives its layouts."""
    return random.sample(range(size), count)


class SparsityConfig:
    """The base of the configs. A subclass of your own defines `make_layout`."""

    def __init__(
        self, num_heads: int, block: int = 16, different_layout_per_head: bool = False
    ) -> None:
        self.num_heads = self._size("num_heads", num_heads, least=1)
        self.block = self._size("block", block, least=1)
        self.different_layout_per_head = bool(different_layout_per_head)
        self.num_layout_heads = self.num_heads if different_layout_per_head else 1

    def setup_layout(self, seq_len: int) -> Tensor:
        """Zeros of a layout's shape and dtype."""
        blocks, rest = divmod(self._size("seq_len", seq_len, least=0), self.block)
        if rest:
            raise self._refusal(f"the length {seq_len} is no multiple of the block, {self.block}")
        return torch.zeros((self.num_heads, blocks, blocks), dtype=torch.int64)

    def check_and_propagate_first_head_layout(self, layout: Tensor) -> Tensor:
        if not self.different_layout_per_head:
            layout[1:] = layout[0]
        return layout

    def make_layout(self, seq_len: int) -> Tensor:
        """0 and 1, as int64 [heads, blocks of queries, blocks of keys]."""
        for name in _DEEPSPEEDS_STEPS:
            if hasattr(self, name):
                raise self._refusal(
                    f"the layout is made in one step, so '{name}' would be ignored; "
                    "change the result of super().make_layout() instead"
                )
        layout = self.setup_layout(seq_len)
        size = layout.shape[1]
        for head in range(self.num_layout_heads if size else 0):
            live = torch.frombuffer(self._live_blocks(size, head), dtype=torch.uint8)
            layout[head] = live.view(size, size)
        return self.check_and_propagate_first_head_layout(layout)

    def _rule(self) -> SparseRule:
        raise ArgumentError("it has no layout; use a subclass, such as FixedSparsityConfig")

    def _live_blocks(self, size: int = 0, head: int = 0) -> bytearray:
        """With no size, this only checks the rule."""
        try:
            return self._rule().live_blocks(size, head, _sample)
        except ArgumentError as error:
            problem = str(error)
        raise self._refusal(problem)

    def _size(self, name: str, value: object, least: int | None = None) -> int:
        size = integer(type(self).__name__, name, value)
        if least is not None and size < least:
            raise self._refusal(f"argument '{name}' must be at least {least}, but got {size}")
        return size

    def _sizes(self, name: str, values: Sequence[int]) -> list[int]:
        return [self._size(name, value) for value in values]

    def _refusal(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{type(self).__name__}: {problem}")


def _is_unidirectional(attention: str) -> bool:
    if attention not in ("unidirectional", "bidirectional"):
        raise ArgumentError(
            'argument \'attention\' must be "unidirectional" or "bidirectional", '
            f"but got {attention!r}"
        )
    return attention == "unidirectional"


class DenseSparsityConfig(SparsityConfig):
    """Every block."""

    def _rule(self) -> SparseRule:
        return SparseRule.dense()


class FixedSparsityConfig(SparsityConfig):
    """Windows on the diagonal, whose last blocks are global columns."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_local_blocks: int = 4,
        num_global_blocks: int = 1,
        attention: str = "bidirectional",
        horizontal_global_attention: bool = False,
        num_different_global_patterns: int = 1,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_local_blocks = self._size("num_local_blocks", num_local_blocks)
        self.num_global_blocks = self._size("num_global_blocks", num_global_blocks)
        self.attention = attention
        self.horizontal_global_attention = bool(horizontal_global_attention)
        self.num_different_global_patterns = self._size(
            "num_different_global_patterns", num_different_global_patterns
        )
        if self.num_different_global_patterns > 1 and not different_layout_per_head:
            raise self._refusal("several global patterns need different_layout_per_head=True")
        self._live_blocks()

    def _rule(self) -> SparseRule:
        return SparseRule.fixed(
            self.num_local_blocks,
            self.num_global_blocks,
            self.num_different_global_patterns,
            _is_unidirectional(self.attention),
            self.horizontal_global_attention,
        )


class VariableSparsityConfig(SparsityConfig):
    """Windows of the given sizes on the diagonal, with global columns and random blocks."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_random_blocks: int = 0,
        local_window_blocks: Sequence[int] = (4,),
        global_block_indices: Sequence[int] = (0,),
        global_block_end_indices: Sequence[int] | None = None,
        attention: str = "bidirectional",
        horizontal_global_attention: bool = False,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_random_blocks = self._size("num_random_blocks", num_random_blocks)
        self.local_window_blocks = self._sizes("local_window_blocks", local_window_blocks)
        self.global_block_indices = self._sizes("global_block_indices", global_block_indices)
        self.global_block_end_indices = (
            None
            if global_block_end_indices is None
            else self._sizes("global_block_end_indices", global_block_end_indices)
        )
        self.attention = attention
        self.horizontal_global_attention = bool(horizontal_global_attention)
        self._live_blocks()

    def _rule(self) -> SparseRule:
        return SparseRule.variable(
            self.num_random_blocks,
            self.local_window_blocks,
            self.global_block_indices,
            self.global_block_end_indices,
            _is_unidirectional(self.attention),
            self.horizontal_global_attention,
        )


class BigBirdSparsityConfig(SparsityConfig):
    """A sliding window, random blocks, and the first rows and columns."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_random_blocks: int = 1,
        num_sliding_window_blocks: int = 3,
        num_global_blocks: int = 1,
        attention: str = "bidirectional",
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_random_blocks = self._size("num_random_blocks", num_random_blocks)
        self.num_sliding_window_blocks = self._size(
            "num_sliding_window_blocks", num_sliding_window_blocks
        )
        self.num_global_blocks = self._size("num_global_blocks", num_global_blocks)
        self.attention = attention
        self._live_blocks()

    def _rule(self) -> SparseRule:
        return SparseRule.big_bird(
            self.num_random_blocks,
            self.num_sliding_window_blocks,
            self.num_global_blocks,
            _is_unidirectional(self.attention),
        )


class BSLongformerSparsityConfig(SparsityConfig):
    """A sliding window, with global rows and columns."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_sliding_window_blocks: int = 3,
        global_block_indices: Sequence[int] = (0,),
        global_block_end_indices: Sequence[int] | None = None,
        attention: str = "bidirectional",
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_sliding_window_blocks = self._size(
            "num_sliding_window_blocks", num_sliding_window_blocks
        )
        self.global_block_indices = self._sizes("global_block_indices", global_block_indices)
        self.global_block_end_indices = (
            None
            if global_block_end_indices is None
            else self._sizes("global_block_end_indices", global_block_end_indices)
        )
        self.attention = attention
        self._live_blocks()

    def _rule(self) -> SparseRule:
        return SparseRule.longformer(
            self.num_sliding_window_blocks,
            self.global_block_indices,
            self.global_block_end_indices,
            _is_unidirectional(self.attention),
        )


class LocalSlidingWindowSparsityConfig(SparsityConfig):
    """A sliding window alone."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        num_sliding_window_blocks: int = 3,
        attention: str = "unidirectional",
    ) -> None:
        super().__init__(num_heads, block)
        self.num_sliding_window_blocks = self._size(
            "num_sliding_window_blocks", num_sliding_window_blocks
        )
        self.attention = attention
        self._live_blocks()

    def _rule(self) -> SparseRule:
        return SparseRule.sliding_window(
            self.num_sliding_window_blocks, _is_unidirectional(self.attention)
        )
