"""Rounding a dense matrix to the types that need no search, by llama.cpp's rules."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from combs_jax.quant.packed import FORMATS, Packed

SIMPLE_KINDS = tuple(kind for kind, form in FORMATS.items() if not form.two_level)


def round_to(matrix: Float[Array, "out width"], kind: str) -> Packed:
    form, rows = FORMATS[kind], matrix.shape[0]
    groups, top = matrix.astype(jnp.float32).reshape(rows, -1, form.group), 2 ** sum(form.planes) - 1
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    if form.minimum:
        scale, groups = (high - low) / top, groups - low
    elif kind == "q8_0":
        scale = jnp.maximum(high, -low) / 127
    else:  # the value of the largest size becomes quant 0, the end with one more level
        scale = jnp.take_along_axis(groups, jnp.abs(groups).argmax(-1, keepdims=True), axis=-1) / -form.zero
    steps = groups * jnp.where(scale == 0, 0, 1 / scale)
    quants = jax.lax.round(steps) + form.zero if kind == "q8_0" else jnp.floor(steps + (form.zero + 0.5))
    terms = jnp.concatenate([scale, -low][: form.terms], axis=-1).reshape(rows, -1).astype(jnp.float16)
    return Packed.from_quants(kind, jnp.clip(quants, 0, top).reshape(matrix.shape), terms, None)
