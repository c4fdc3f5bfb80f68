"""New caches from old ones: rewinding, and resetting, selecting and repeating rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from combs_jax.cache.pages import allocate, pages_for
from combs_jax.cache.state import Cache, check_usable
from combs_jax.cache.store import PAGE, Store
from combs_jax.errors import CombsError, whole_number
from combs_jax.sharding.programs import program
from combs_jax.tracing import is_tracing


def _map_stores(function: Any, stores: Any, paged: bool) -> Any:
    """Applies a function to each array of the stores that have pages, or of those that have rows."""

    def one(store: Store) -> Store:
        return jax.tree.map(function, store) if (store.layout == "pages") == paged else store

    return jax.tree.map(one, stores, is_leaf=lambda node: isinstance(node, Store))


@program(donate_argnames="stores")
def copy_pages(stores: Any, sources: Int[Array, " n"], targets: Int[Array, " n"]) -> Any:
    """The stores with each source page copied over its target. A target of -1 is passed over."""

    def copied(pages: Array) -> Array:
        return pages.at[targets].set(pages[sources], mode="drop", wrap_negative_indices=False)

    return _map_stores(copied, stores, paged=True)


def _with_own_pages(cache: Cache) -> tuple[Cache, Bool[Array, " batch"]]:
    """Frees the pages past each row's length, and copies a partly filled page that another row also lists.

    Also gives the rows for which the pool had no page to copy to.
    """
    if cache.table is None:
        return cache, jnp.zeros_like(cache.failed)
    rows, columns = jnp.arange(cache.batch), jnp.arange(cache.table.shape[1])[None]
    table = jnp.where(columns < pages_for(cache.lengths)[:, None], cache.table, -1)
    partial = (columns == (cache.lengths // PAGE)[:, None]) & (table >= 0)
    # A page stays with the rows that fill it, or else with the first that lists it.
    claims = jnp.where(partial, rows[:, None], -1)
    owners = jnp.full(cache.pool, cache.batch).at[table].min(claims, mode="drop", wrap_negative_indices=False)
    moving = partial & (owners[table] != rows[:, None])
    granted, short = allocate(jnp.where(moving, -1, table), cache.pool, cache.lengths)
    sources, targets = (jnp.where(moving, pages, -1).max(1) for pages in (table, granted))
    return dataclasses.replace(cache, layers=copy_pages(cache.layers, sources, targets), table=granted), short


def _finished(cache: Cache, short: Array) -> Cache:
    if not is_tracing() and np.asarray(short).any():
        raise CombsError(
            f"the cache is full: row {np.asarray(short).argmax()} needs its own copy of a shared page, and all "
            f"{cache.pool} are in use. Make the cache with more pages"
        )
    return cache


def _integers(values: Any, name: str) -> Any:
    values = jnp.asarray(values) if is_tracing() else np.asarray(values)
    if values.size and not jnp.issubdtype(values.dtype, jnp.integer):
        raise CombsError(f"{name} must be whole numbers, not {values.dtype}")
    return (values if is_tracing() else values.astype(np.int64).clip(-(2**30), 2**30)).astype(np.int32)


def _refusals(cache: Cache, lengths: Any, peaks: Any, n: Any) -> dict[str, Any]:
    """The rows that cannot lose `n` tokens, by the reason."""
    left, again = lengths - n, "Reset the row and prefill it again"
    refusals = {"it holds {length}, and the number must be from 0 to that": (n < 0) | (left < 0)}
    for store, layer in zip(cache.layers, cache.spec.layers, strict=True):
        if store.layout == "ring" and layer.window is not None:
            # The ring holds the slots from peak - size on, and the next token needs those from left + 1 - window on.
            reach = store.size + 1 - layer.window
            reason = f"a sliding layer's ring reaches back {reach} tokens from the row's greatest length. {again}"
            refusals[reason] = (left > 0) & (peaks > store.size) & (peaks - left > reach)
    if (boundary := cache.spec.longrope_boundary) is not None and cache.rope_lengths is None:
        reason = f"its keys are rotated for more than {boundary} tokens (longrope). {again}"
        refusals[reason] = (lengths > boundary) & (left > 0) & (left <= boundary)
    return refusals


def _positions(cache: Cache) -> Cache:
    """Without its stores, unless they may change: a program would copy them all."""
    return cache if cache.pool else dataclasses.replace(cache, layers=())


@program()
def _shortened(cache: Cache, n: Array, refused: Array) -> tuple[Cache, Array]:
    lengths = cache.lengths - jnp.where(refused, 0, n)
    peaks = jnp.where(lengths > 0, cache.peaks, 0)
    cache, short = _with_own_pages(dataclasses.replace(cache, lengths=lengths, peaks=peaks))
    return dataclasses.replace(cache, failed=cache.failed | refused | short), short


def rewind(cache: Cache, n: ArrayLike | list[int]) -> Cache:
    """The cache without its last `n` tokens: a number, or one a row."""
    check_usable(cache)
    if (counts := _integers(n, "the tokens to rewind")).shape not in ((), (cache.batch,)):
        raise CombsError(f"rewind takes one number, or one for each of the {cache.batch} rows")
    lengths, peaks = (cache.lengths, cache.peaks) if is_tracing() else jax.device_get((cache.lengths, cache.peaks))
    counts, refused = counts + 0 * lengths, lengths < 0
    for reason, rows in _refusals(cache, lengths, peaks, counts).items():
        if not is_tracing() and rows.any():
            row = rows.argmax()
            raise CombsError(
                f"row {row} cannot be rewound by {counts[row]} tokens: {reason.format(length=lengths[row])}"
            )
        refused |= rows
    shortened, short = _shortened(_positions(cache), counts, refused)
    return _finished(dataclasses.replace(shortened, layers=shortened.layers or cache.layers), short)


def _row_numbers(cache: Cache, rows: Any) -> Any:
    rows = _integers(rows, "rows")
    if rows.ndim != 1:
        raise CombsError(f"rows must be a list of row numbers, not have the shape {list(rows.shape)}")
    if not is_tracing() and (outside := (rows < -cache.batch) | (rows >= cache.batch)).any():
        raise CombsError(f"there is no row {rows[outside.argmax()]} in a cache of {cache.batch} rows")
    return rows


@program()
def _emptied(cache: Cache, rows: Array) -> Cache:
    chosen = jnp.zeros_like(cache.failed).at[rows].set(True, mode="drop")
    lengths, peaks = jnp.where(chosen, 0, cache.lengths), jnp.where(chosen, 0, cache.peaks)
    table = None if cache.table is None else jnp.where(chosen[:, None], -1, cache.table)
    return dataclasses.replace(cache, lengths=lengths, peaks=peaks, failed=cache.failed & ~chosen, table=table)


def reset(cache: Cache, rows: ArrayLike | list[int] | None = None) -> Cache:
    """The cache with these rows, or all, empty and no longer marked as failed."""
    check_usable(cache)
    numbers = np.arange(cache.batch, dtype=np.int32) if rows is None else _row_numbers(cache, rows)
    return dataclasses.replace(_emptied(dataclasses.replace(cache, layers=()), numbers), layers=cache.layers)


@program(static_argnames="pool")
def _selected(cache: Cache, rows: Array, pool: int) -> tuple[Cache, Array]:
    def picked(values: Array) -> Array:
        return values[rows]

    def grown(pages: Array) -> Array:
        return jnp.pad(pages, [(0, pool - cache.pool)] + [(0, 0)] * (pages.ndim - 1))

    outside = (rows < -cache.batch) | (rows >= cache.batch)
    layers = _map_stores(grown, _map_stores(picked, cache.layers, paged=False), paged=True)
    positions = jax.tree.map(picked, dataclasses.replace(cache, layers=()))
    selected, short = _with_own_pages(dataclasses.replace(positions, layers=layers, pool=pool))
    return dataclasses.replace(selected, failed=selected.failed | outside | short), short


def select_rows(cache: Cache, rows: ArrayLike | list[int]) -> Cache:
    """A cache of these rows, in this order. A row may come several times; in a paged cache, its copies share pages.

    A pool that was sized with `pages=` keeps its size. Any other grows to keep room for full rows.
    """
    check_usable(cache)
    if not len(numbers := _row_numbers(cache, rows)):
        raise CombsError("a cache has at least one row; select one or more")
    grows = cache.pool and not cache.pool_is_fixed
    pool = max(cache.pool, len(numbers) * pages_for(cache.max_len)) if grows else cache.pool
    return _finished(*_selected(cache, numbers, pool))


def repeat_rows(cache: Cache, times: int) -> Cache:
    """The cache with each row `times` in a row, to continue one prompt in several ways."""
    check_usable(cache)
    return select_rows(cache, np.repeat(np.arange(cache.batch), whole_number("times", times, 1, 2**20 // cache.batch)))
