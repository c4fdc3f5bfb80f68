"""What the array-level products share."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from combs_jax.kernels.hopper.products import GATES

SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))


def compiler_params(**options: bool) -> plgpu.CompilerParams:
    semantics = plgpu.LoweringSemantics.Lane
    return plgpu.CompilerParams(approx_math=True, lowering_semantics=semantics, reduction_scratch_bytes=0, **options)


def gated(gate: str, sums: Array) -> Array:
    """The gate of the left half of `sums`, times the right half."""
    (a, b), out = GATES[gate], sums.shape[1] // 2
    gates, values = sums[:, :out], sums[:, out:]
    half = gates * (gates * gates * (b / 2) + a / 2) if b else gates * (a / 2)
    return ((jnp.tanh(half) * 0.5 + 0.5) * gates * values).astype(jnp.bfloat16)
