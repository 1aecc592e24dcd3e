import torch
from torch import Tensor

from kiln._errors import ArgumentError
from kiln.compat.sparse_attention._configs import FixedSparsityConfig, SparsityConfig
from kiln.compat.sparse_attention._corner import corner_of
from kiln.compat.sparse_attention._masks import Masks, bias_and_mask, require_mode
from kiln.torch import BlockLayout, attention
from kiln.torch._attend import require_tensor
from kiln.torch._scalars import integer

_NAME = "SparseSelfAttention"


def _blocks_in(length: int, layout: Tensor, block: int) -> int:
    longest = min(layout.shape[-2:]) * block
    if not 0 < length <= longest:
        raise ArgumentError(
            f"{_NAME}: the length must be from 1 to the 'max_seq_length' of {longest}, "
            f"but is {length}"
        )
    return (length + block - 1) // block


class SparseSelfAttention(torch.nn.Module):
    """Fused attention on [batch, heads, length, dim].

    `master_layout` is made for `max_seq_length`, and a shorter call takes its top left corner.
    """

    master_layout: Tensor

    def __init__(
        self,
        sparsity_config: SparsityConfig | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "mul",
        max_seq_length: int = 2048,
    ) -> None:
        super().__init__()
        require_mode(_NAME, "key_padding_mask_mode", key_padding_mask_mode)
        require_mode(_NAME, "attn_mask_mode", attn_mask_mode)
        self.sparsity_config = sparsity_config or FixedSparsityConfig(num_heads=4)
        self.key_padding_mask_mode = key_padding_mask_mode
        self.attn_mask_mode = attn_mask_mode
        length = integer(_NAME, "max_seq_length", max_seq_length)
        self.register_buffer("master_layout", self.sparsity_config.make_layout(length))
        self._is_synchronized = False

    def get_layout(self, L: int) -> Tensor:
        """The layout for `L` tokens, on the CPU. Under torch.distributed it is that of rank 0."""
        self._synchronize()
        blocks = _blocks_in(integer(_NAME, "L", L), self.master_layout, self.sparsity_config.block)
        return self.master_layout[..., :blocks, :blocks].cpu()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            require_tensor(_NAME, name, tensor, "batch", "heads", "length", "dim")
        batch, heads, length, dim = query.shape
        if key.shape[2] != length and key.shape[2:] == (dim, length):
            key = key.mT
        modes = self.key_padding_mask_mode, self.attn_mask_mode
        masks = Masks(rpe, key_padding_mask, attn_mask, *modes)
        bias, mask = bias_and_mask(_NAME, masks, (batch, heads, length, key.shape[2]))
        self._synchronize()
        layout, block = self.master_layout, self.sparsity_config.block
        blocks = _blocks_in(length, layout, block)
        if type(self).get_layout is not SparseSelfAttention.get_layout:
            layout = self.get_layout(blocks * block)
        corner = corner_of(_NAME, layout, blocks, block)
        if isinstance(corner, BlockLayout):
            return attention(query, key, value, bias=bias, mask=mask, block_layout=corner)
        seen = corner[..., :length, :length].to(query.device)
        return attention(query, key, value, bias=bias, mask=seen if mask is None else mask & seen)

    # torch.compile runs this while it traces.
    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _synchronize(self) -> None:
        distributed = torch.distributed
        if (
            not self._is_synchronized
            and distributed.is_available()
            and distributed.is_initialized()
        ):
            distributed.broadcast(self.master_layout, src=0)
            self._is_synchronized = True
