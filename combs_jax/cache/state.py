"""The cache as a whole: a store for each layer, and each row's position."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Int

from combs_jax.cache.pages import allocate, pages_for
from combs_jax.cache.store import PAGE, Span, Store, round_up
from combs_jax.errors import CombsError, whole_number
from combs_jax.memory import check_allocation
from combs_jax.params import Params, resolve_spec
from combs_jax.sharding.programs import program
from combs_jax.spec import MAX_LENGTH, ArchSpec
from combs_jax.tracing import is_tracing
from combs_jax.weights import format_bytes, nbytes

RING_SLACK = 16  # tokens that can always be rewound after a ring has wrapped


class Usage(NamedTuple):
    """How full a cache is."""

    tokens: int  # in all rows
    used_slots: int  # of a paged cache: whole pages, and a shared page once
    slots: int
    nbytes: int


@struct.dataclass
class Cache:
    """Keys and values of the tokens seen so far. A value: no call changes it unless it is donated."""

    layers: tuple[Store, ...]
    lengths: Int[Array, " batch"]
    peaks: Int[Array, " batch"]  # the greatest length so far, which says what a ring has overwritten
    failed: Bool[Array, " batch"]  # rows that went wrong under a trace, where nothing can raise
    table: Int[Array, "batch pages"] | None  # of a paged cache
    rope_lengths: Int[Array, " batch"] | None  # pinned lengths for length-dependent RoPE
    spec: ArchSpec = struct.field(pytree_node=False)
    max_len: int = struct.field(pytree_node=False)
    pool: int = struct.field(pytree_node=False)  # pages in all; 0 when contiguous
    pool_is_fixed: bool = struct.field(pytree_node=False, default=False)  # else it grows with the number of rows

    @property
    def batch(self) -> int:
        return self.lengths.shape[-1]

    @functools.cached_property
    def _on_host(self) -> tuple[np.ndarray, np.ndarray]:
        """`lengths` and `failed`. Reading them waits for the device, so `with_known_lengths` fills this in."""
        return jax.device_get((self.lengths, self.failed))

    @property
    def usage(self) -> Usage:
        """Read from the device, so not available under a trace."""
        tokens = int(np.asarray(self.lengths).sum())
        if self.table is None:
            return Usage(tokens, tokens, self.batch * self.max_len, nbytes(self))
        table = np.asarray(self.table)
        return Usage(tokens, len(np.unique(table[table >= 0])) * PAGE, self.pool * PAGE, nbytes(self))

    def __repr__(self) -> str:
        if not isinstance(self.lengths, jax.Array) or isinstance(self.lengths, jax.core.Tracer):
            return f"Cache(max_len={self.max_len}, lengths={self.lengths})"
        kind = "paged" if self.pool else "contiguous"
        lengths = np.array2string(np.asarray(self.lengths), threshold=8, separator=", ")
        size = f"{format_bytes(nbytes(self))} of {self.layers[0].data.dtype}"
        return f"Cache({kind}, batch={self.batch}, max_len={self.max_len}, lengths={lengths}, {size})"


def default_dtype(params: Params) -> np.dtype:
    """The params' dtype. But JAX 0.10 on a CPU converts a whole bfloat16 cache to write one token: six times slower."""
    converts = jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"
    return np.dtype(np.float32) if converts else params.dtype


def cache_dtype(params: Params, dtype: DTypeLike | None) -> np.dtype:
    """The dtype that a user asked for."""
    name = default_dtype(params).name if dtype is None else getattr(dtype, "__name__", str(dtype))
    if name not in ("bfloat16", "float32", "int8"):
        raise CombsError(f"a cache's dtype must be bfloat16, float32 or int8, not {name}")
    return jnp.dtype(name)


def check_kind(kind: str) -> None:
    if kind not in ("contiguous", "paged"):
        raise CombsError(f"a cache's kind must be 'contiguous' or 'paged', not {kind!r}")


def check_usable(cache: Cache) -> None:
    if not isinstance(cache, Cache):
        raise CombsError(f"cache must come from init_cache, not be a {type(cache).__name__}")
    if not is_tracing() and any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(cache)):
        raise CombsError("this cache was given up with donate=True; go on from the cache that the call returned")


def slot_bytes(spec: ArchSpec, dtype: np.dtype) -> int:
    """What one token takes in one layer."""
    return 2 * spec.num_kv_heads * (spec.head_dim * dtype.itemsize + (4 if dtype == np.int8 else 0))


def ring_size(window: int | None, max_len: int) -> int:
    """The slots of a layer's ring; 0 where a ring would save nothing."""
    return ring if window is not None and (ring := round_up(window + RING_SLACK)) < max_len else 0


def init_cache(
    params: Params,
    batch: int,
    max_len: int,
    *,
    kind: Literal["contiguous", "paged"] = "contiguous",
    dtype: DTypeLike | None = None,
    rope_length: ArrayLike | None = None,
    pages: int | None = None,
    spec: ArchSpec | None = None,
) -> Cache:
    """An empty cache in which each of `batch` rows holds up to `max_len` tokens.

    `dtype` is the params' by default, and may be "int8". `pages` sizes a paged cache's pool, by default for full rows.
    `rope_length` pins the length that longrope and dynamic RoPE see: a number, or one a row.
    """
    batch, max_len = whole_number("batch", batch, 1, 2**20), whole_number("max_len", max_len, 1, MAX_LENGTH)
    spec, dtype = resolve_spec(params, spec), cache_dtype(params, dtype)
    check_kind(kind)
    if pages is not None and kind != "paged":
        raise CombsError("pages= sizes the pool of a paged cache; pass kind='paged' with it")
    pool = whole_number("pages", batch * pages_for(max_len) if pages is None else pages, 1) if kind == "paged" else 0
    slots = sum(batch * ring_size(layer.window, max_len) or pool * PAGE or batch * max_len for layer in spec.layers)
    way_out = "Lower batch or max_len, or use dtype='int8'"
    check_allocation("this cache", slots * slot_bytes(spec, dtype), params.final_norm, way_out)
    cache = empty_cache(params.final_norm, spec, batch, max_len, pool, dtype)
    cache = dataclasses.replace(cache, pool_is_fixed=pages is not None)
    if rope_length is None:
        return cache
    pinned = jnp.asarray(rope_length)
    if pinned.shape not in ((), (batch,)) or not jnp.issubdtype(pinned.dtype, jnp.integer):
        raise CombsError(f"rope_length must be a whole number, or one for each of the {batch} rows")
    return dataclasses.replace(cache, rope_lengths=cache.lengths + pinned.astype(jnp.int32))


# `beside` is unused but kept: it puts the cache on the params' device or mesh.
@program(static_argnums=range(1, 8), keep_unused=True)
def empty_cache(
    beside: Array,
    spec: ArchSpec,
    batch: int,
    max_len: int,
    pool: int,
    dtype: np.dtype,
    rings: bool = True,
    pooled: bool = False,
) -> Cache:
    def store(window: int | None) -> Store:
        if rings and (ring := ring_size(window, max_len)):
            return Store.empty("ring", batch, spec.num_kv_heads, ring, spec.head_dim, dtype, pooled)
        if pool:
            return Store.empty("pages", pool, spec.num_kv_heads, PAGE, spec.head_dim, dtype)
        return Store.empty("rows", batch, spec.num_kv_heads, round_up(max_len), spec.head_dim, dtype, pooled)

    zeros = jnp.zeros(batch, jnp.int32)
    table = jnp.full((batch, pages_for(max_len)), -1, jnp.int32) if pool else None
    stores = tuple(store(layer.window) for layer in spec.layers)
    return Cache(stores, zeros, zeros, jnp.zeros(batch, bool), table, None, spec, max_len, pool)


def _refusals(cache: Cache, spec: ArchSpec, lengths: Any, count: Any) -> tuple[Any, Any]:
    """The rows that `count` more tokens would overflow, and those they would carry across longrope's boundary."""
    boundary = spec.longrope_boundary if cache.rope_lengths is None else None
    boundary = MAX_LENGTH if boundary is None else boundary
    return lengths + count > cache.max_len, (lengths > 0) & (lengths <= boundary) & (lengths + count > boundary)


def check_room(cache: Cache, spec: ArchSpec, count: np.ndarray) -> np.ndarray:
    """Raises where `advance` would mark a row as failed, and else gives the lengths that it would reach."""
    lengths, failed = cache._on_host
    full, crossing = _refusals(cache, spec, lengths, count)
    if failed.any():
        raise CombsError(
            f"row {failed.argmax()} of this cache failed under a trace (an overflow, a bad token id or an impossible "
            "rewind; see cache.failed). Reset the row, or start from a new cache"
        )
    if full.any():
        row = full.argmax()
        raise CombsError(
            f"the cache is full: row {row} holds {lengths[row]} of max_len={cache.max_len} tokens and cannot take "
            f"{count[row]} more. Make the cache with a larger max_len"
        )
    if crossing.any():
        raise CombsError(
            f"row {crossing.argmax()} would grow past {spec.longrope_boundary} tokens, where longrope changes the "
            "rotation of its cached keys. Prefill it again from an empty cache, or pin init_cache(..., rope_length=)"
        )
    if cache.table is not None and (wanted := (pages_for(lengths + count) - pages_for(lengths)).sum()):
        free = cache.pool - cache.usage.used_slots // PAGE
        if wanted > free:
            raise CombsError(
                f"the cache is full: these tokens need {wanted} more pages and {free} of {cache.pool} are free. "
                "Make the cache with more pages"
            )
    return lengths + count


def with_known_lengths(cache: Cache, lengths: np.ndarray) -> Cache:
    """The result of a checked call, which the next check then need not wait for."""
    vars(cache)["_on_host"] = lengths, np.zeros(len(lengths), bool)
    return cache


def advance(
    cache: Cache, spec: ArchSpec, count: Int[Array, " batch"], bad: Bool[Array, " batch"]
) -> tuple[Cache, Span]:
    """Books `count` more tokens a row. A row that is `bad` or has no room is marked as failed and takes none."""
    full, crossing = _refusals(cache, spec, cache.lengths, count)
    failed, table = cache.failed | bad | full | crossing, cache.table
    if table is not None:
        table, short = allocate(table, cache.pool, cache.lengths + jnp.where(failed, 0, count))
        failed |= short
    span = Span(cache.lengths, jnp.where(failed, 0, count), table=table)
    lengths = span.start + span.count
    peaks = jnp.maximum(cache.peaks, lengths)
    return dataclasses.replace(cache, lengths=lengths, peaks=peaks, failed=failed, table=table), span
