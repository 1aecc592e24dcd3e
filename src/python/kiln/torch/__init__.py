"""Optimizers and attention for PyTorch, on CPUs and NVIDIA GPUs."""

from kiln.torch import _transformers
from kiln.torch._adafactor import Adafactor
from kiln.torch._adamw import AdamW
from kiln.torch._attention import attention
from kiln.torch._block_layout import BlockLayout
from kiln.torch._differentiable import differentiable
from kiln.torch._eight_bit import AdamW8bit, Lion8bit
from kiln.torch._flex.attention import flex_attention
from kiln.torch._flex.block_mask import and_masks, create_block_mask, or_masks
from kiln.torch._lion import Lion
from kiln.torch._muon import Muon
from kiln.torch._rule_optimizer import Optimizer
from kiln.torch._schedule_free import AdamWScheduleFree
from kiln.torch._sdpa import scaled_dot_product_attention

__all__ = [
    "Adafactor",
    "AdamW",
    "AdamW8bit",
    "AdamWScheduleFree",
    "BlockLayout",
    "Lion",
    "Lion8bit",
    "Muon",
    "Optimizer",
    "and_masks",
    "attention",
    "create_block_mask",
    "differentiable",
    "flex_attention",
    "or_masks",
    "scaled_dot_product_attention",
]

_transformers.register()
