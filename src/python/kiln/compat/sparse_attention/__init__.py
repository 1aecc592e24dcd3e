"""DeepSpeed's block-sparse attention, with its names and arguments, on CPUs and NVIDIA GPUs."""

from kiln.compat.sparse_attention._configs import (
    BigBirdSparsityConfig,
    BSLongformerSparsityConfig,
    DenseSparsityConfig,
    FixedSparsityConfig,
    LocalSlidingWindowSparsityConfig,
    SparsityConfig,
    VariableSparsityConfig,
)
from kiln.compat.sparse_attention._matmul import MatMul
from kiln.compat.sparse_attention._self_attention import SparseSelfAttention
from kiln.compat.sparse_attention._softmax import Softmax

__all__ = [
    "BSLongformerSparsityConfig",
    "BigBirdSparsityConfig",
    "DenseSparsityConfig",
    "FixedSparsityConfig",
    "LocalSlidingWindowSparsityConfig",
    "MatMul",
    "Softmax",
    "SparseSelfAttention",
    "SparsityConfig",
    "VariableSparsityConfig",
]
