"""Matrix products and attention: GPU kernels, each with a plain-JAX twin that is its reference and its fallback."""

from combs_jax.kernels.dispatch import plain_jax

__all__ = ["plain_jax"]
