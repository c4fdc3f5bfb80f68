"""The page table. A page is free when no row lists it, so there is no other state to keep in step.

Rows share only whole pages: a row's last, partly filled page is its own, and appending never copies.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from combs_jax.cache.store import PAGE


def pages_for(lengths: Any) -> Any:
    return (lengths + PAGE - 1) // PAGE


def in_use(table: Int[Array, "batch pages"], pool: int) -> Bool[Array, " pool"]:
    return jnp.zeros(pool, bool).at[table].set(True, mode="drop", wrap_negative_indices=False)


def allocate(
    table: Int[Array, "batch pages"], pool: int, lengths: Int[Array, " batch"]
) -> tuple[Int[Array, "batch pages"], Bool[Array, " batch"]]:
    """The table with pages enough for `lengths`, and the rows for which the pool had too few."""
    wanted = (table < 0) & (jnp.arange(table.shape[1])[None] < pages_for(lengths)[:, None])
    (free,) = jnp.nonzero(~in_use(table, pool), size=pool, fill_value=-1)
    turn = jnp.cumsum(wanted.ravel()).reshape(table.shape) - 1
    granted = free.at[turn].get(mode="fill", fill_value=-1).astype(table.dtype)
    short = (wanted & (granted < 0)).any(axis=1)
    return jnp.where(wanted & ~short[:, None], granted, table), short
