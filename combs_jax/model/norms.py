"""RMSNorm."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from combs_jax.spec import ArchSpec


def rms_norm(spec: ArchSpec, x: Float[Array, "*rows width"], weight: Array | None) -> Float[Array, "*rows width"]:
    """In float32. Without a weight there is no norm at this place, and `x` passes."""
    if weight is None:
        return x
    x = x.astype(jnp.float32)
    gain = jnp.broadcast_to(weight.astype(jnp.float32) + spec.norm_offset, x.shape)
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + spec.norm_eps) * gain
