"""Attention over a store in plain JAX, block by block, so that the whole score matrix never exists."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from combs_jax.cache.store import PAGE, Span, Store, round_up
from combs_jax.kernels.dispatch import has_cudnn, has_kernels, on_cpu, when_differentiated, with_twin
from combs_jax.kernels.matmul import contract
from combs_jax.sharding.programs import current_mesh

MASKED = -1e30  # finite, so that a query that sees no key gives no NaN
CUDNN_LENGTH = 512  # shorter rows do not repay its set-up


class Scoring(NamedTuple):
    """How a layer turns queries and keys into scores."""

    scale: float
    softcap: float | None
    window: int | None


def visible(
    span: Span, queries: Int[Array, "batch q"], keys: Int[Array, "batch k"], window: int | None
) -> Bool[Array, "batch q k"]:
    """Which slots each query slot attends to."""
    seen = (keys[:, None] <= queries[:, :, None]) & (keys[:, None] >= 0)
    if span.tree is not None:
        at = functools.partial(jnp.take_along_axis, axis=1, mode="clip")
        seen &= queries[:, :, None] < at(span.tree.until, keys)[:, None]
        queries, keys = at(span.tree.positions, queries), at(span.tree.positions, keys)
    return seen if window is None else seen & (keys[:, None] > queries[:, :, None] - window)


def masked_scores(
    q: Float[Array, "batch kv_heads group q dim"],
    k: Float[Array, "batch kv_heads k dim"],
    seen: Bool[Array, "batch q k"],
    scoring: Scoring,
) -> Float[Array, "batch kv_heads group q k"]:
    scores = contract("bhgqd,bhkd->bhgqk", q, k) * scoring.scale
    if scoring.softcap is not None:
        scores = jnp.tanh(scores / scoring.softcap) * scoring.softcap
    return jnp.where(seen[:, None, None], scores, MASKED)


def _block_sizes(batch_heads: int, length: int, capacity: int) -> tuple[int, int]:
    """Small blocks skip most on a CPU. On an accelerator a loop's turns are dear, so blocks fill a memory budget."""
    if on_cpu():
        return min(length, 128), min(capacity, 128)
    queries = min(length, 1024)
    return queries, min(capacity, max(PAGE, min(4096, round_up(2**25 // (batch_heads * queries)))))


def _attend(q: Array, store: Store, span: Span, *, scoring: Scoring, differentiable: bool) -> Array:
    (batch, length, heads, dim), kv_heads, capacity = q.shape, store.data.shape[1], store.capacity(span)
    block_q, block_k = _block_sizes(batch * heads, length, capacity)
    blocks, end = -(-capacity // block_k), span.start + span.count
    dtype = jnp.float32 if on_cpu() and block_q < 64 else q.dtype  # on a CPU, small bfloat16 products are slow

    def attend_block(q: Array, offset: Array | int) -> Array:
        queries = span.slots(block_q) + offset
        live = span.count > offset
        newest = jnp.where(live, jnp.minimum(queries[:, -1] + 1, end), 0).max()
        last, first = jnp.minimum(-(-newest // block_k), blocks), jnp.int32(0)
        if scoring.window is not None and store.layout != "ring" and span.tree is None:
            first = jnp.where(live, jnp.maximum(queries[:, 0] - scoring.window + 1, 0), capacity).min() // block_k

        def step(index: Array | int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            top, total, out = state
            begin = jnp.minimum(index * block_k, capacity - block_k)  # the last block overlaps the one before it
            stored = (begin + jnp.arange(block_k, dtype=jnp.int32))[None]
            keys = store.held_at(span, stored)
            keys = jnp.where((stored >= index * block_k) & (keys < end[:, None]), keys, -1)
            kv = store.read(span, begin, block_k, dtype)
            scores = masked_scores(q, kv[:, :, 0], visible(span, queries, keys, scoring.window), scoring)
            new_top = lax.stop_gradient(jnp.maximum(top, scores.max(-1, keepdims=True)))
            weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            out = out * decay + contract("bhgqk,bhkd->bhgqd", weights.astype(dtype), kv[:, :, 1])
            return new_top, total * decay + weights.sum(-1, keepdims=True), out

        def step_if_needed(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            needed = (index >= first) & (index < last)
            if span.tree is not None:  # most blocks hold other branches alone
                needed &= (
                    span.tree.until.take(index * block_k + jnp.arange(block_k), axis=1, mode="clip") > queries[:, :1]
                ).any()
            return lax.cond(needed, step, lambda _, same: same, index, state)

        column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        state = (column + MASKED / 2, column, jnp.zeros(q.shape, jnp.float32))
        if blocks == 1:
            state = step(0, state)
        elif differentiable:  # reverse mode needs a fixed number of turns
            state = lax.fori_loop(0, blocks, jax.checkpoint(step_if_needed), state)
        else:
            state = lax.fori_loop(first, last, step if span.tree is None else step_if_needed, state)
        _, total, out = state
        return out / jnp.where(total > 0, total, 1)

    padded = jnp.pad(q.astype(dtype), ((0, 0), (0, -length % block_q), (0, 0), (0, 0)))
    tiles = padded.reshape(batch, -1, block_q, kv_heads, heads // kv_heads, dim).transpose(1, 0, 3, 4, 2, 5)
    if length == block_q:
        out = attend_block(tiles[0], 0)[None]
    else:
        offsets = jnp.arange(0, length, block_q, dtype=jnp.int32)
        out = lax.map(jax.checkpoint(lambda tile: attend_block(*tile)), (tiles, offsets))
    return out.transpose(1, 0, 4, 2, 3, 5).reshape(batch, -1, heads, dim)[:, :length].astype(q.dtype)


def _row_by_row(function: Callable[..., Array], q: Array, store: Store, span: Span) -> Array:
    """Together, rows all read as many blocks as the longest. Pieces of prompts lie far apart, so they go in turn."""

    def one(row: tuple[Array, Span]) -> Array:
        q, span = jax.tree.map(lambda values: values[None], row)
        return function(q, store, span)[0]

    return lax.map(one, (q, span))


def attend(
    q: Float[Array, "batch seq heads dim"], store: Store, span: Span, scoring: Scoring
) -> Float[Array, "batch seq heads dim"]:
    """Causal attention of the span's queries over a store that holds the span's keys already."""
    fast, plain = (functools.partial(_attend, scoring=scoring, differentiable=flag) for flag in (False, True))
    if on_cpu() and store.layout == "pages" and len(q) > 1 and q.shape[1] >= PAGE and current_mesh() is None:
        fast = functools.partial(_row_by_row, fast)
    if not kernels_apply(q.dtype, store):
        return when_differentiated(fast, plain)(q, store, span)
    from combs_jax.kernels.hopper.chunk_attention import chunk_attention

    return with_twin(functools.partial(chunk_attention, scoring=scoring), plain)(q, store, span)


def kernels_apply(dtype: DTypeLike, store: Store) -> bool:
    shaped = store.data.shape[-1] in (64, 96, 128, 256) and store.size % PAGE == 0
    return has_kernels() and shaped and dtype == store.data.dtype == jnp.bfloat16


def attend_uncached(
    q: Float[Array, "batch seq heads dim"], kv: Float[Array, "batch seq kv_heads 2 dim"], span: Span, scoring: Scoring
) -> Float[Array, "batch seq heads dim"]:
    """As `attend`, where the span's keys are the only ones. That is the one case that cuDNN's causal mask fits."""

    def general(q: Array, kv: Array, span: Span) -> Array:
        whole_pages = jnp.pad(kv, ((0, 0), (0, -kv.shape[1] % PAGE), (0, 0), (0, 0), (0, 0)))
        return attend(q, Store(jnp.moveaxis(whole_pages, 1, 3), None, "rows"), span, scoring)

    def cudnn(q: Array, kv: Array, span: Span) -> Array:
        k, v = kv[:, :, :, 0], kv[:, :, :, 1]
        return jax.nn.dot_product_attention(q, k, v, scale=scoring.scale, is_causal=True, implementation="cudnn")

    _, length, _, dim = q.shape
    plain = span.tree is None and scoring.softcap is None and (scoring.window or length) >= length
    if has_cudnn() and plain and q.dtype == jnp.bfloat16 and dim in (64, 96, 128) and length >= CUDNN_LENGTH:
        return with_twin(cudnn, general)(q, kv, span)
    return general(q, kv, span)
