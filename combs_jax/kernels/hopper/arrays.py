"""What the array-level kernels share."""

import functools

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from combs_jax.kernels.hopper.products import GATES

SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
TILE = plgpu.Layout.WGMMA

# From JAX 0.12 on, a plain assignment must cover whole cache lines.
store = functools.partial(plgpu.store, optimized=False) if hasattr(plgpu, "store") else lambda ref, x: ref.set(x, ...)


def compiler_params(**options: bool) -> plgpu.CompilerParams:
    semantics = plgpu.LoweringSemantics.Lane
    return plgpu.CompilerParams(approx_math=True, lowering_semantics=semantics, reduction_scratch_bytes=0, **options)


def first_column(tile: Array, out: int, columns: int) -> Array:
    """Where a tile of a result starts. The last one may overlap the one before it."""
    return jnp.minimum(tile * columns, out - columns)


def across(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    """A tile in which `vector` runs along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), TILE)


def gated(gate: str, sums: Array) -> Array:
    """The gate of the left half of `sums`, times the right half."""
    (a, b), out = GATES[gate], sums.shape[1] // 2
    gates, values = sums[:, :out], sums[:, out:]
    half = gates * (gates * gates * (b / 2) + a / 2) if b else gates * (a / 2)
    return ((jnp.tanh(half) * 0.5 + 0.5) * gates * values).astype(jnp.bfloat16)
