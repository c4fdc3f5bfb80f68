"""One token a row: rotate, store its key and value, and attend, in one kernel that reads any store in place.

A cluster serves one KV head of one row. Its warps take turns over tiles of 16 keys, each with a running softmax, and
their results are merged through shared memory.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from combs_jax.cache.store import Span, Store
from combs_jax.kernels.attention import MASKED, Scoring
from combs_jax.kernels.hopper import threads
from combs_jax.kernels.hopper.threads import LOG2_E, MULTIPROCESSORS, Launch, Threads

TILE = 16  # keys


class _Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    turn: Array | None
    start: Array
    tokens: Array  # 1, or 0 for a row that sits out
    places: Array | None  # the page table, or the cache rows


class _Shape(NamedTuple):
    kv_heads: int
    group: int
    dim: int
    pairs: int
    layout: str
    size: int
    pages: int
    scoring: Scoring
    warps: int
    splits: int

    def record(self, warp: Any, head: Any) -> Any:
        """The word at which a partial result lies: its values, its top score, its total weight. Queries come first."""
        return self.group * self.dim // 2 + (warp * self.group + head) * (self.dim + 2)


class _Block:
    def __init__(self, t: Threads, shape: _Shape, inputs: _Inputs, data: Any):
        self.t, self.shape, self.inputs, self.data = t, shape, inputs, data
        self.row, self.head = t.cluster // shape.kv_heads, t.cluster % shape.kv_heads
        self.warp, self.line, self.quad = t.thread // 32, t.thread % 32 // 4, t.thread % 4
        self.chunk = 8 if shape.dim % 64 == 0 else 4  # dimensions of a value that a thread loads at once
        self.live = t.load(inputs.tokens, self.row, 4)[0] > 0
        self.position = t.select(self.live, t.load(inputs.start, self.row, 4)[0], 0)
        own = inputs.places is None or shape.layout == "pages"
        self.unit = self.row if own else t.select(self.live, t.load(inputs.places, self.row, 4)[0], 0)
        window = shape.scoring.window
        self.first = 0 if window is None else t.maximum(self.position - (window - 1), 0) // TILE
        self.last = self.position // TILE

    def locate(self, slot: Any) -> Any:
        """The key's number among the store's vectors. Its value is `size` further on."""
        t, shape, unit = self.t, self.shape, self.unit
        if shape.layout == "pages":
            unit = t.maximum(t.load(self.inputs.places, self.row * shape.pages + slot // shape.size, 4)[0], 0)
        return (unit * shape.kv_heads + self.head) * (2 * shape.size) + (
            slot if shape.layout == "rows" else slot % shape.size
        )

    def tile(self, turn: Any) -> tuple[Any, Any]:
        """This warp's tile in a turn, and its first vector. Past the last tile, it is the last one's vector."""
        tile = self.first + (turn * self.shape.warps + self.warp) * self.shape.splits + self.t.rank
        return tile, self.locate(self.t.minimum(tile, self.last) * TILE)

    def prefetch(self, turn: Any) -> None:
        """Has a tile wait in the L2 cache. Smaller heads have enough warps to keep memory busy, and larger ones no
        registers to spare."""
        if self.shape.dim != 128:
            return
        t, shape, (tile, vector) = self.t, self.shape, self.tile(turn)
        wanted = (t.thread % 32 < 2) & (tile <= self.last)
        t.prefetch(self.data, vector + t.thread % 2 * shape.size, 2 * shape.dim, TILE, wanted)

    def items(self, heads: int) -> list[tuple[Any, Any, Any]]:
        """This thread's share of `heads` vectors, a pair of dimensions at a time: head, pair, and whether it exists."""
        t, count = self.t, heads * self.shape.dim // 2
        numbers = [t.thread + first for first in range(0, count, 32 * self.shape.warps)]
        return [
            (t.minimum(n, count - 1) // (self.shape.dim // 2), n % (self.shape.dim // 2), n < count) for n in numbers
        ]

    def fetch(self, array: Any, vector: Any, pair: Any, rotate: bool) -> Callable[[], Any]:
        """Starts loading two dimensions of a vector, and returns the function that finishes them as a bfloat16 pair."""
        t, half, first = self.t, self.shape.pairs // 2, vector * (self.shape.dim // 2)

        def floats(source: Any, index: Any) -> list[Any]:
            return [t.as_float(word) for word in t.load(source, index, 8)]

        own = floats(array, first + pair)
        if not rotate or not half:
            return lambda: t.pair(*own)
        other = floats(array, first + (pair + half) % (2 * half))
        cos, sin = (floats(self.inputs.turn, (self.row * 2 + part) * half + pair % half) for part in (0, 1))
        sign = t.select(pair < half, -1.0, 1.0)
        return lambda: t.pair(
            *(t.select(pair < 2 * half, own[i] * cos[i] + sign * other[i] * sin[i], own[i]) for i in (0, 1))
        )

    def prepare(self) -> None:
        """Queries go to shared memory. Every block stores the same key and value, so that none waits for another."""
        t, shape, inputs = self.t, self.shape, self.inputs
        heads, one = self.items(shape.group), self.items(1)
        queries = [self.fetch(inputs.q, t.cluster * shape.group + head, pair, True) for head, pair, _ in heads]
        news = [[self.fetch(x, t.cluster, pair, x is inputs.k) for x in (inputs.k, inputs.v)] for _, pair, _ in one]
        vector = self.locate(self.position)
        for (head, pair, real), query in zip(heads, queries, strict=True):
            t.store_shared(head * (shape.dim // 2) + pair, 4, [query()], real)
        for (_, pair, real), both in zip(one, news, strict=True):
            for part, new in enumerate(both):
                t.store(self.data, (vector + part * shape.size) * (shape.dim // 2) + pair, 4, [new()], real & self.live)
        t.sync()

    def score(self, raw: Any, key: Any) -> Any:
        """In powers of two."""
        t, (scale, cap, window) = self.t, self.shape.scoring
        if cap is None:
            score = raw * (scale * LOG2_E)
        else:
            score = (1.0 - t.reciprocal(t.exp2(raw * (2 * LOG2_E * scale / cap)) + 1.0) * 2.0) * (cap * LOG2_E)
        seen = key <= self.position
        return t.select(seen if window is None else seen & (key > self.position - window), score, MASKED)

    def attend(self) -> tuple[Any, Any, list[list[Any]]]:
        t, shape = self.t, self.shape
        pieces, chunks, workers = shape.dim // 32, shape.dim // (8 * self.chunk), shape.warps * shape.splits
        at = t.minimum(self.line, shape.group - 1) * (shape.dim // 8) + self.quad
        query = [t.load_shared(at, 16, 4 * piece) for piece in range(pieces)]

        def one_tile(turn: Any, state: Any) -> Any:
            top, total, out = state
            tile, vector = self.tile(turn)
            at = (vector + self.line) * (4 * pieces) + self.quad
            keys = [[t.load(self.data, at, 16, 4 * (half * pieces + i)) for i in range(pieces)] for half in (0, 8)]
            at = (vector + shape.size + 2 * self.quad) * (8 * chunks) + self.line
            values = [
                [t.load(self.data, at, 2 * self.chunk, 8 * (key * chunks + i)) for key in (0, 1, 8, 9)]
                for i in range(chunks)
            ]
            self.prefetch(turn + 1)
            scores = []
            for half, key in zip((0, 8), keys, strict=True):
                raw = [0.0] * 4
                for q, k in zip(query, key, strict=True):
                    raw = t.mma([q[2], 0, q[3], 0], k[2:], t.mma([q[0], 0, q[1], 0], k[:2], raw))
                scores += [self.score(raw[i], tile * TILE + 2 * self.quad + (half + i)) for i in (0, 1)]
            new_top = functools.reduce(t.maximum, scores, top)
            for lanes in (1, 2):
                new_top = t.maximum(new_top, t.swap(new_top, lanes))
            decay, weights = t.exp2(top - new_top), [t.exp2(score - new_top) for score in scores]
            left = [t.pair(*weights[:2]), 0, t.pair(*weights[2:]), 0]
            new_out = []
            for index, (even, odd) in enumerate(out):
                chunk, element = divmod(index, self.chunk)
                a, b, c, d = (words[element // 2] for words in values[chunk])
                halves = t.high_halves if element % 2 else t.low_halves
                new_out.append(t.mma(left, [halves(a, b), halves(c, d)], [even * decay, odd * decay, 0.0, 0.0])[:2])
            return new_top, total * decay + weights[0] + weights[1] + weights[2] + weights[3], new_out

        return t.loop(
            (self.last - self.first) // workers + 1,
            one_tile,
            (MASKED / 2, 0.0, [[0.0, 0.0] for _ in range(shape.dim // 8)]),
        )

    def merged(self, head: Any, pair: Any, sources: list[tuple[int, int | None]]) -> list[Any]:
        """Two values, the top score and the total weight, over the partial results at some (warp, rank)."""
        t, shape, parts = self.t, self.shape, []
        for warp, rank in sources:
            at = shape.record(warp, head) // 2
            words = t.load_shared(at + pair, 8, 0, rank) + t.load_shared(at, 8, shape.dim // 2, rank)
            parts.append([t.as_float(word) for word in words])
        top, sums = functools.reduce(t.maximum, [part[2] for part in parts]), [0.0] * 4
        for part in parts:
            weight = t.exp2(part[2] - top)
            sums = [value * weight + old for value, old in zip(part, sums, strict=True)]
        return [sums[0], sums[1], top, sums[3]]

    def finish(self, top: Any, total: Any, out: list[list[Any]], result: Any) -> None:
        t, shape, real = self.t, self.shape, self.line < self.shape.group
        for lanes in (1, 2):
            total = total + t.swap(total, lanes)
        at = shape.record(self.warp, self.line) // 2
        t.store_shared(at + shape.dim // 2, 8, [t.as_word(top), t.as_word(total)], real)
        for index in range(0, len(out), 2):
            for side in (0, 1):
                dim = index // self.chunk * 8 * self.chunk + side * self.chunk + index % self.chunk
                t.store_shared(
                    at + self.quad * self.chunk + dim // 2, 8, [t.as_word(out[index + i][side]) for i in (0, 1)], real
                )
        t.sync()
        items = self.items(shape.group)
        results = [self.merged(head, pair, [(warp, None) for warp in range(shape.warps)]) for head, pair, _ in items]
        if shape.splits > 1:
            for (head, pair, real), values in zip(items, results, strict=True):
                at, words = shape.record(shape.warps, head) // 2, [t.as_word(value) for value in values]
                t.store_shared(at + pair, 8, words[:2], real)
                t.store_shared(at + shape.dim // 2, 8, words[2:], real)
            t.sync(cluster=True)
            share = shape.group * shape.dim // 2 // shape.splits
            number = t.rank * share + t.minimum(t.thread, share - 1)
            items = [(number // (shape.dim // 2), number % (shape.dim // 2), t.thread < share)]
            results = [self.merged(*items[0][:2], [(shape.warps, rank) for rank in range(shape.splits)])]
        for (head, pair, real), (even, odd, _, total) in zip(items, results, strict=True):
            word = t.pair(even * t.reciprocal(total), odd * t.reciprocal(total))
            t.store(result, (t.cluster * shape.group + head) * (shape.dim // 2) + pair, 4, [word], real)
        if shape.splits > 1:  # a block's shared memory must outlive its readers
            t.sync(cluster=True)


def applies(q: Array, k: Array, turn: Array | None, span: Span) -> bool:
    """A group's queries are the eight upper rows of a product, and dimensions move two at a time."""
    return (
        q.shape[1] == 1
        and q.shape[2] <= 8 * k.shape[2]
        and span.tree is None
        and (turn is None or turn.shape[-1] % 2 == 0)
    )


def _division(clusters: int, keys: int, pairs: int) -> tuple[int, int]:
    """Warps in a block and blocks in a cluster: enough to fill the chip, and no more than the keys can use."""
    splits = 1
    while splits < 8 and clusters * splits * 2 <= MULTIPROCESSORS and splits * 8 * TILE < keys:
        splits *= 2
    warps = 4 if clusters > MULTIPROCESSORS * 2 else 8
    return warps, splits if pl.cdiv(pairs, splits) <= 32 * warps else 1


@functools.partial(jax.jit, static_argnames=("scoring", "division"))
def decode_attention(
    q: Array,
    k: Array,
    v: Array,
    turn: Array | None,
    store: Store,
    span: Span,
    *,
    scoring: Scoring,
    division: tuple[int, int] | None = None,
) -> tuple[Array, Store]:
    """Takes what `self_attention` does: float32 `[batch, 1, heads, dim]`, not yet rotated."""
    (batch, _, heads, dim), kv_heads = q.shape, k.shape[2]
    warps, splits = division or _division(batch * kv_heads, store.capacity(span), heads // kv_heads * dim // 2)
    places = span.table if store.layout == "pages" else span.rows
    pairs, pages = 0 if turn is None else turn.shape[-1], store.capacity(span) // store.size
    shape = _Shape(kv_heads, heads // kv_heads, dim, pairs, store.layout, store.size, pages, scoring, warps, splits)

    def body(t: Threads, inputs: _Inputs, result: Any, data: Any) -> None:
        block = _Block(t, shape, inputs, data)
        block.prefetch(0)
        block.prepare()
        block.finish(*block.attend(), result)

    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    grid = Launch(batch * kv_heads, splits, warps, 4 * shape.record(warps + 1, 0))
    inputs, out_type = (
        _Inputs(q, k, v, turn, span.start, span.count, places),
        jax.ShapeDtypeStruct(q.shape, jnp.bfloat16),
    )
    out, data = threads.launch("decode_attention", body, grid, inputs, out_type, store.data)
    return out, dataclasses.replace(store, data=data)
