"""Attention, any kernel, and kiln.optim's rules for JAX, on CPUs and NVIDIA GPUs."""

from kiln.jax._attention import dot_product_attention
from kiln.jax._call import call
from kiln.jax._state import restore
from kiln.jax._transform import transform

__all__ = ["call", "dot_product_attention", "restore", "transform"]
