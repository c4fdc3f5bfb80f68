"""Rotary position embeddings, in float32."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from combs_jax.spec import Rope


def _exponents(rope: Rope) -> np.ndarray:
    return np.arange(0, rope.dims, 2, dtype=np.float32) / np.float32(rope.dims)


def plain_frequencies(rope: Rope) -> np.ndarray:
    return 1 / (rope.theta ** _exponents(rope).astype(np.float64)).astype(np.float32)


def fixed_frequencies(rope: Rope) -> np.ndarray:
    """Radians a position for each pair of dimensions; for length-dependent kinds, those of a short row."""
    plain = plain_frequencies(rope)
    if rope.divisors:
        return plain / np.array(rope.divisors, np.float32)
    if rope.kind == "linear":
        return plain / rope.factor
    if rope.kind == "llama3":
        turns = plain * rope.original_length / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
    elif rope.kind == "yarn":
        low, high = (
            rope.dims * math.log(rope.original_length / (2 * math.pi * turns)) / (2 * math.log(rope.theta))
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, rope.dims - 1)
        kept = 1 - (np.arange(rope.dims // 2, dtype=np.float32) - low) / (high - low or 0.001)
    else:
        return plain
    kept = np.clip(kept, 0, 1)
    return plain * kept + plain / rope.factor * (1 - kept)


def _frequencies(rope: Rope, lengths: Int[Array, "batch seq"]) -> Array:
    short = jnp.asarray(fixed_frequencies(rope))[None, None]
    if not rope.follows_length:
        return short
    if rope.kind == "longrope":
        long = jnp.asarray(plain_frequencies(rope) / np.array(rope.long_divisors, np.float32))[None, None]
    else:
        stretch = jnp.maximum(rope.factor * lengths.astype(jnp.float32) / rope.original_length - (rope.factor - 1), 1)
        theta = rope.theta * stretch ** (rope.dims / max(rope.dims - 2, 1))
        long = 1 / theta[..., None] ** _exponents(rope)[None, None]
    return jnp.where(lengths[..., None] > rope.original_length, long, short)


def rotation(
    rope: Rope, positions: Int[Array, "batch seq"], lengths: Int[Array, "batch #seq"]
) -> Float[Array, "batch seq 2 pairs"]:
    """The cosines and sines for tokens at `positions`, in rows of `lengths`."""
    angles = positions[..., None].astype(jnp.float32) * _frequencies(rope, lengths)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=2) * rope.attention_factor


def rotate(x: Float[Array, "batch seq heads dim"], turn: Float[Array, "batch seq 2 pairs"] | None) -> Array:
    """Turns dimension i with dimension i + pairs. Dimensions past the pairs stay as they are."""
    if turn is None:
        return x
    pairs, cos, sin = turn.shape[-1], turn[:, :, :1], turn[:, :, 1:]
    first, second, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
