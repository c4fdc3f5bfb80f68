"""The named places at which activations are captured or patched. A place that nobody names costs nothing."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from combs_jax.cache.store import Span, Store
from combs_jax.errors import CombsError
from combs_jax.kernels.attention import Scoring, masked_scores, visible
from combs_jax.kernels.matmul import contract
from combs_jax.model.attention import remember
from combs_jax.model.rope import rotate
from combs_jax.spec import ArchSpec

WEIGHTS = "attn_weights"
KEYS = "_keys"  # after the name of captured attention weights: the position of the key in each of their columns
LAYER_SITES = ("q", "k", "v", WEIGHTS, "attn_heads", "attn_out", "resid_mid", "mlp_hidden", "mlp_out", "resid")


def site_names(spec: ArchSpec) -> list[str]:
    """Every place's name, in the order of computation."""
    return ["embed", *(f"layers.{i}.{site}" for i in range(len(spec.layers)) for site in LAYER_SITES), "final"]


class Place(NamedTuple):
    """Which activations a patch is given."""

    site: str
    positions: Int[Array, "batch seq"]
    keys: Int[Array, "batch seq keys"] | None  # of attention weights: each column's position, or -1 if it is not seen


class Patch(Protocol):
    """A pytree that changes each token's activation by that token's position alone, so that no layout matters."""

    @property
    def rows(self) -> int:
        """1 if it treats all rows alike; else the size of the batch that it was made for."""

    def __call__(self, x: Float[Array, "batch seq *shape"], place: Place) -> Float[Array, "batch seq *shape"]: ...


def check_rows(patches: Mapping[str, tuple[Patch, ...]] | None, batch: int | None) -> None:
    """Refuses patches that were made for another batch. `batch` is None where rows are not the user's own."""
    for name, chain in (patches or {}).items():
        for rows in {patch.rows for patch in chain} - {1, batch}:
            here = "this call arranges rows in its own way" if batch is None else f"this call has {batch}"
            raise CombsError(
                f"the patch at {name} holds activations captured from {rows} rows, and {here}. Call forward with "
                "the same number of rows, or capture one row, which serves every row of every call"
            )


@struct.dataclass
class Taps:
    """The patches and captures of one call, by name."""

    patches: dict[str, tuple[Patch, ...]]
    positions: Int[Array, "batch seq"]
    real: Bool[Array, "batch seq"]
    wanted: tuple[str, ...] = struct.field(pytree_node=False)

    def under(self, prefix: str) -> "Taps":
        """One layer's, by their names within it, so that layers that are tapped alike are traced once."""
        patches = {name.removeprefix(prefix): chain for name, chain in self.patches.items() if name.startswith(prefix)}
        wanted = tuple(name.removeprefix(prefix) for name in self.wanted if name.startswith(prefix))
        return Taps(patches, self.positions, self.real, wanted)

    def __contains__(self, site: str) -> bool:
        return site in self.patches or site in self.wanted

    def apply(self, seen: dict[str, Array], site: str, x: Array, keys: Array | None = None) -> Array:
        """`x` as its patches leave it, noted in `seen` if it is wanted."""
        if site not in self:
            return x
        value = x.astype(jnp.float32)
        for patch in self.patches.get(site, ()):
            changed = self.real[:, :, None] if keys is None else self.real[:, :, None, None] & (keys[:, :, None] >= 0)
            changed = jnp.expand_dims(changed, range(changed.ndim, value.ndim))
            value = jnp.where(changed, patch(value, Place(site, self.positions, keys)), value)
        if site in self.wanted:
            seen |= {site: value} if keys is None else {site: value, site + KEYS: keys}
        return value.astype(x.dtype)


def explicit_attention(
    tap: Callable[..., Array],
    q: Array,
    k: Array,
    v: Array,
    turn: Array | None,
    store: Store | None,
    span: Span,
    scoring: Scoring,
    dtype: np.dtype,
) -> tuple[Array, Store | None]:
    """`self_attention` with the whole matrix of weights, which passes through `tap`."""
    (batch, length, heads, dim), kv_heads = q.shape, k.shape[2]
    store, readable, place = remember(store, span, jnp.stack([rotate(k, turn), v], 3).astype(dtype), scoring.window)
    capacity, last = readable.capacity(place), (place.start + place.count - 1)[:, None]
    slots = readable.held_at(place, jnp.arange(capacity, dtype=jnp.int32)[None])
    slots = jnp.where(slots <= last, slots, -1)
    seen = visible(place, place.slots(length), slots, scoring.window)
    positions = slots + (span.start - place.start)[:, None]
    if span.tree is not None:
        positions = jnp.take_along_axis(span.tree.positions, positions, axis=1, mode="clip")

    kv = readable.read(place, 0, capacity, jnp.float32)
    grouped = rotate(q, turn).astype(dtype).astype(jnp.float32).reshape(batch, length, kv_heads, -1, dim)
    scores = masked_scores(jnp.moveaxis(grouped, 1, 3), kv[:, :, 0], seen, scoring)
    weights = jnp.moveaxis(jax.nn.softmax(scores) * seen[:, None, None], 3, 1).reshape(batch, length, heads, capacity)
    weights = tap(WEIGHTS, weights, jnp.where(seen, positions[:, None], -1))
    attended = contract("bqhgk,bhkd->bqhgd", weights.reshape(batch, length, kv_heads, -1, capacity), kv[:, :, 1])
    return attended.reshape(q.shape).astype(dtype), store
