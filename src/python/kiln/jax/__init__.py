"""kiln.optim's rules for JAX, on CPUs and NVIDIA GPUs. It needs optax."""

from kiln.jax._transform import transform

__all__ = ["transform"]
