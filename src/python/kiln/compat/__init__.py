"""Other packages' attention, with their names and arguments, on Kiln's kernels."""

from kiln.compat import flash_attn, flash_attn_triton, sparse_attention
from kiln.compat._install import install

__all__ = ["flash_attn", "flash_attn_triton", "install", "sparse_attention"]
