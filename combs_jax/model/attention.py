"""Self-attention: rotate, store the new keys and values, attend."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from combs_jax.cache.store import Span, Store
from combs_jax.kernels.attention import Scoring, attend, attend_uncached, kernels_apply
from combs_jax.kernels.dispatch import with_twin
from combs_jax.model.rope import rotate


def remember(
    store: Store | None, span: Span, kv: Float[Array, "batch seq kv_heads 2 dim"], window: int | None
) -> tuple[Store | None, Store, Span]:
    """The store with the new keys and values, then a store and span in which every key that they need can be read."""
    if store is None:
        return None, Store(jnp.moveaxis(kv, 1, 3), None, "rows"), span
    written, length = store.write(span, kv), kv.shape[1]
    if store.layout != "ring" or window is None or window + length - 1 <= store.size:
        return written, written, span
    # The chunk's last tokens overwrite keys that its first ones still need.
    rows, place = store.unrolled(span, window, length)
    return written, rows.write(place, kv), place


def self_attention(
    q: Float[Array, "batch seq heads dim"],
    k: Float[Array, "batch seq kv_heads dim"],
    v: Float[Array, "batch seq kv_heads dim"],
    turn: Float[Array, "batch seq 2 pairs"] | None,
    store: Store | None,
    span: Span,
    scoring: Scoring,
    dtype: np.dtype,
) -> tuple[Float[Array, "batch seq heads dim"], Store | None]:
    def plain(q: Array, k: Array, v: Array, turn: Array | None, store: Store | None, span: Span) -> tuple[Array, Any]:
        q, kv = rotate(q, turn).astype(dtype), jnp.stack([rotate(k, turn).astype(dtype), v.astype(dtype)], axis=3)
        if store is None:
            return attend_uncached(q, kv, span, scoring), None
        store, readable, place = remember(store, span, kv, scoring.window)
        return attend(q, readable, place, scoring), store

    run: Callable[..., tuple[Array, Any]] = plain
    if store is not None and kernels_apply(dtype, store):
        from combs_jax.kernels.hopper.decode_attention import applies, decode_attention

        if applies(q, k, turn, span):
            run = with_twin(functools.partial(decode_attention, scoring=scoring), plain)
    return run(q, k, v, turn, store, span)
