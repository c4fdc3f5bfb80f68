"""A softmax's summary of `x @ w.T`, so that the logits never go through memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from combs_jax.kernels.hopper import arrays
from combs_jax.kernels.hopper.tall_products import COLUMNS, fits, tall_products
from combs_jax.kernels.hopper.threads import LOG2_E
from combs_jax.kernels.softmax import Summary, merged


def applies(x: Array, w: Any) -> bool:
    dense = isinstance(w, jax.Array) and w.dtype == x.dtype == jnp.bfloat16
    return dense and fits(x) and len(w) >= COLUMNS and len(w) % 8 == 0


@functools.partial(jax.jit, static_argnames="interpret")
def head_summary(x: Float[Array, "rows width"], w: Float[Array, "vocab width"], *, interpret: Any = None) -> Summary:
    vocab = len(w)
    tiles = jnp.arange(pl.cdiv(vocab, COLUMNS))

    def finish(sums: Array, rows: Any, tile: Array, out_ref: Any) -> None:
        columns = plgpu.broadcasted_iota(jnp.int32, sums.shape, 1, layout=arrays.TILE)
        if vocab % COLUMNS:  # the last tile must not count what it shares with the one before it
            sums = jnp.where(columns >= tile * COLUMNS - arrays.first_column(tile, vocab, COLUMNS), sums, -jnp.inf)
        top = sums.max(axis=1)
        below = sums - arrays.across(top, sums.shape, 0)
        best = jnp.where(below == 0, columns, COLUMNS - 1).min(axis=1).astype(jnp.float32)
        for index, values in enumerate((top, best, jnp.exp2(below * LOG2_E).sum(axis=1))):
            arrays.store(out_ref.at[index, tile, rows], values)

    result = jax.ShapeDtypeStruct((3, len(tiles), len(x)), jnp.float32)
    top, best, total = tall_products(x, (w,), finish, result, [], "head_summary", interpret)
    starts = arrays.first_column(tiles, vocab, COLUMNS)[:, None]
    return merged((top, best.astype(jnp.int32) + starts, total), axis=0)
