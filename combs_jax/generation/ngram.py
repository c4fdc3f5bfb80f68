"""Guessing a sequence's next tokens from what followed its last few tokens before."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

LONGEST = 8  # tokens compared; of equally long matches, the latest wins
TRUSTED = 3  # a shorter match is wrong too often to pay for checking its guess


def guess(
    tokens: Int[Array, "rows slots"], lengths: Int[Array, " rows"], count: int
) -> tuple[Int[Array, "rows count"], Bool[Array, " rows"]]:
    """`count` guessed tokens a row, and whether the match behind them is long enough to be trusted."""
    slots, ends = jnp.arange(tokens.shape[1])[None], lengths[:, None]
    matching, matched = slots < ends - 1, jnp.zeros_like(tokens)
    for back in range(LONGEST):
        wanted = jnp.take_along_axis(tokens, ends - 1 - back, axis=1, mode="clip")
        matching &= (jnp.roll(tokens, back, axis=1) == wanted) & (slots >= back)
        matched += matching
    best = (matched * tokens.shape[1] + slots).max(1, keepdims=True)
    first = best % tokens.shape[1] + 1
    places = first + jnp.arange(count)[None] % jnp.maximum(ends - first, 1)  # a match near the end repeats
    return jnp.take_along_axis(tokens, places, axis=1, mode="clip"), best[:, 0] // tokens.shape[1] >= TRUSTED
