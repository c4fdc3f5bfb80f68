"""One layer's keys and values, and where a call's tokens go in them."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from combs_jax.sharding.meshes import parts
from combs_jax.sharding.programs import current_mesh, in_place

PAGE = 64  # slots in a page; rows and rings are whole numbers of pages too


def round_up(count: int, multiple: int = PAGE) -> int:
    return -(-count // multiple) * multiple


class Tree(NamedTuple):
    """Rows that hold a tree of tokens in depth-first order: a token attends to its ancestors alone."""

    positions: Int[Array, "batch slots"]  # each slot's depth
    until: Int[Array, "batch slots"]  # the first slot past each slot's subtree


@struct.dataclass
class Span:
    """A call's tokens: row b appends its first `count[b]` tokens at slot `start[b]`."""

    start: Int[Array, " batch"]
    count: Int[Array, " batch"]
    rows: Int[Array, " batch"] | None = None  # the cache row behind each row; None: the same number
    table: Int[Array, "batch pages"] | None = None  # each row's pages; -1 where it has none
    tree: Tree | None = None  # needs stores without rings

    def slots(self, length: int) -> Int[Array, "batch length"]:
        return self.start[:, None] + jnp.arange(length, dtype=jnp.int32)[None]

    def cache_rows(self) -> Int[Array, " batch"]:
        return jnp.arange(self.start.shape[0], dtype=jnp.int32) if self.rows is None else self.rows


@struct.dataclass
class Store:
    """Keys and values in one array. The layout says what its first axis is, and where slot s of a row lies.

    "rows": at [row, s]. "ring": at [row, s % size]. "pages": at [table[row, s // size], s % size].
    """

    data: Array  # [rows or pages, kv_heads, 2, size, head_dim]
    scales: Float[Array, "units kv_heads 2 size"] | None  # of int8 data
    layout: Literal["rows", "ring", "pages"] = struct.field(pytree_node=False)
    pooled: bool = struct.field(pytree_node=False, default=False)  # whether any row of a call may use any row or page

    @classmethod
    def empty(
        cls,
        layout: Literal["rows", "ring", "pages"],
        units: int,
        kv_heads: int,
        size: int,
        head_dim: int,
        dtype: DTypeLike,
        pooled: bool = False,
    ) -> "Store":
        shape = (units, kv_heads, 2, size)
        scales = jnp.zeros(shape, jnp.float32) if jnp.dtype(dtype) == jnp.int8 else None
        return cls(jnp.zeros((*shape, head_dim), dtype), scales, layout, pooled or layout == "pages")

    @property
    def size(self) -> int:
        return self.data.shape[3]

    @property
    def logical_axes(self) -> tuple[str | None, str]:
        return None if self.pooled else "rows", "kv_heads"

    def capacity(self, span: Span) -> int:
        """The slots that one row can hold."""
        return self.size * span.table.shape[1] if self.layout == "pages" and span.table is not None else self.size

    def locate(self, span: Span, slots: Int[Array, "batch n"]) -> tuple[Int[Array, "batch n"], Int[Array, "batch n"]]:
        """The row or page of each slot, and the offset in it."""
        if self.layout == "pages":
            assert span.table is not None
            return jnp.take_along_axis(span.table, slots // self.size, axis=1, mode="clip"), slots % self.size
        units = jnp.broadcast_to(span.cache_rows()[:, None], slots.shape)
        return units, slots % self.size if self.layout == "ring" else slots

    def held_at(self, span: Span, stored: Int[Array, "1 n"]) -> Int[Array, "#batch n"]:
        """The slot that each place of a row holds once the span is written; negative where a ring is still empty."""
        newest = (span.start + span.count - 1)[:, None]
        return newest - (newest - stored) % self.size if self.layout == "ring" else stored

    def write(self, span: Span, kv: Float[Array, "batch seq kv_heads 2 head_dim"]) -> "Store":
        """The store with the span's tokens in place."""
        index = jnp.arange(kv.shape[1])[None]
        kept = index < span.count[:, None]
        if self.layout == "ring":
            kept &= index >= span.count[:, None] - self.size
        units, offsets = self.locate(span, span.slots(kv.shape[1]))
        units = jnp.where(kept, units, self.data.shape[0])  # out of range, so dropped
        data, scales = kv, None
        if self.scales is not None:
            steps = jnp.abs(kv.astype(jnp.float32)).max(-1) / 127
            data = jnp.round(kv.astype(jnp.float32) / jnp.maximum(steps, 1e-30)[..., None])
            scales = self._at_rows(_scatter, self.scales, units, offsets, steps)
        data = self._at_rows(_scatter, self.data, units, offsets, data)
        return in_place(dataclasses.replace(self, data=data, scales=scales))

    def pick(self, array: Array, span: Span, slots: Int[Array, "batch n"]) -> Array:
        """Some slots of each row from this store's data or scales, as `[batch, n, kv_heads, 2, ...]`."""
        return self._at_rows(
            lambda array, units, offsets: array[units, :, :, offsets], array, *self.locate(span, slots)
        )

    def _at_rows(self, function: Callable[..., Array], array: Array, units: Array, *others: Array) -> Array:
        """`function` of these arrays. Rows that are split among devices go one by one, so that none of them moves."""
        if parts(current_mesh(), self.logical_axes[0], len(array)) == 1:
            return function(array, units, *others)
        each = jax.vmap(lambda *row: function(*(values[None] for values in row))[0])
        return each(array, units - jnp.arange(len(array), dtype=units.dtype)[:, None], *others)

    def read(
        self, span: Span, first: Array | int, count: int, dtype: DTypeLike
    ) -> Float[Array, "batch kv_heads 2 n dim"]:
        """`count` stored slots of each row from `first` on; whole pages, where the layout has pages."""

        def block(array: Array) -> Array:
            if self.layout != "pages":
                part = lax.dynamic_slice_in_dim(array, first, count, axis=3)
                return part if span.rows is None else part[span.rows]
            assert span.table is not None
            pages = lax.dynamic_slice_in_dim(span.table, first // self.size, count // self.size, axis=1)
            part = jnp.moveaxis(array.at[pages].get(mode="fill", fill_value=0, wrap_negative_indices=False), 1, 3)
            return part.reshape(*part.shape[:3], count, *part.shape[5:])

        if self.scales is None:
            return block(self.data).astype(dtype)
        return (block(self.data).astype(jnp.float32) * block(self.scales)[..., None]).astype(dtype)

    def unrolled(self, span: Span, keep: int, room: int) -> tuple["Store", Span]:
        """A ring's last `keep` slots as plain rows with `room` for more, and the span's place in those rows."""
        base = jnp.maximum(span.start - keep, 0)
        slots = base[:, None] + jnp.arange(keep, dtype=jnp.int32)[None]

        def laid_out(array: Array) -> Array:
            kept = jnp.moveaxis(self.pick(array, span, slots), 1, 3)
            padding = [(0, round_up(keep + room) - keep if axis == 3 else 0) for axis in range(kept.ndim)]
            return jnp.pad(kept, padding)

        scales = None if self.scales is None else laid_out(self.scales)
        return Store(laid_out(self.data), scales, "rows"), Span(span.start - base, span.count)


def _scatter(array: Array, units: Int[Array, "batch seq"], offsets: Int[Array, "batch seq"], new: Array) -> Array:
    # Indexing the two whole axes as well keeps the indexed axes leading, so that XLA need not transpose the store.
    zero = jnp.zeros_like(units)
    numbers = lax.ScatterDimensionNumbers(tuple(range(2, new.ndim)), (0, 3), (0, 1, 2, 3))
    indices = jnp.stack([units, zero, zero, offsets], axis=-1)
    return lax.scatter(array, indices, new.astype(array.dtype), numbers, mode="drop", unique_indices=True)
