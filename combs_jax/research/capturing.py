"""Capturing activations, and finding them again by position in another run."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from combs_jax.cache.state import Cache, check_room
from combs_jax.errors import CombsError
from combs_jax.model import inputs as checks
from combs_jax.model.norms import rms_norm
from combs_jax.model.step import Output, step_and_capture
from combs_jax.model.taps import KEYS, WEIGHTS, site_names
from combs_jax.params import Params, resolve_spec
from combs_jax.research.arguments import bucketed, checked_inputs, expand
from combs_jax.sharding.programs import program
from combs_jax.spec import ArchSpec
from combs_jax.tracing import is_tracing
from combs_jax.weights import format_bytes, nbytes


@struct.dataclass
class Capture:
    """One run's results and activations. `run[name]` is an activation, and `patch` takes the whole as a patch."""

    logits: Float[Array, "batch seq vocab"] | None
    cache: Cache | None
    activations: dict[str, Array]  # [batch, seq, ...]; attention weights are [batch, heads, seq, keys]
    positions: Int[Array, "batch seq"]  # each token's place in its row's text; -1 for padding
    key_positions: Int[Array, "batch keys"]  # the same for the columns of attention weights
    chosen: Bool[Array, "batch seq"] | None = None  # what `at` selected; None: all
    layers: Int[Array, " n"] | None = None
    heads: Int[Array, " m"] | None = None

    def __getitem__(self, name: str) -> Array:
        """The activation of that name. With `*` for the layer, those of all captured layers, stacked."""
        if name in self.activations:
            return self.activations[name]
        before, star, after = str(name).partition("*")
        found = [key for key in self.activations if star and key.startswith(before) and key.endswith(after)]
        if before != "layers." or not after.startswith(".") or not found:
            raise CombsError(f"this run did not capture {name!r}; it holds {', '.join(self.activations) or 'nothing'}")
        return jnp.stack([self.activations[key] for key in sorted(found, key=lambda key: int(key.split(".")[1]))])

    def at(self, positions: Any = None, *, layers: Any = None, heads: Any = None) -> "Capture":
        """This run as a patch of just these positions, layers and heads: each a number or a list, traced if need be.

        A negative position counts from the end of each row.
        """
        changes = {"layers": _indices(layers, "layers"), "heads": _indices(heads, "heads")}
        if (wanted := _indices(positions, "positions")) is not None:
            changes["chosen"], found = _choose(self.positions, wanted)
            if not is_tracing() and not (found := np.asarray(found)).all():
                raise CombsError(
                    f"this run captured no token at position {wanted[found.argmin()]}; its last is at "
                    f"{self.positions.max()}. A position counts a row's real tokens from 0, those in the cache included"
                )
        return dataclasses.replace(self, **{name: value for name, value in changes.items() if value is not None})

    def __repr__(self) -> str:
        if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(self)):
            return f"Capture({self.activations})"
        shown = ", ".join([*self.activations][:4] + ["..."] * (len(self.activations) > 4))
        return f"Capture({list(self.positions.shape)} tokens, {format_bytes(nbytes(self.activations))}: {shown})"


def _indices(values: Any, name: str) -> Any:
    if values is None:
        return None
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
    array = (jnp if traced else np).asarray(values)
    if array.ndim > 1 or (array.size and not jnp.issubdtype(array.dtype, jnp.integer)):
        raise CombsError(f"{name} must be a whole number or a flat list of them, not {values!r}")
    return array.reshape(-1).astype(np.int32)


@program()
def _choose(positions: Int[Array, "batch seq"], wanted: Int[Array, " n"]) -> tuple[Array, Array]:
    """Which tokens stand at one of the wanted positions, and which of those positions some token has."""
    wanted, positions = wanted[None, None], positions[:, :, None]
    hits = (positions == jnp.where(wanted < 0, wanted + positions.max(1, keepdims=True) + 1, wanted)) & (positions >= 0)
    return hits.any(2), hits.any((0, 1))


def find_columns(positions: Int[Array, "batch n"], wanted: Int[Array, "batch m"]) -> tuple[Array, Array]:
    """The column of each wanted position in a row of rising ones with padding among them, and whether it has one."""
    columns = jax.vmap(jnp.searchsorted)(lax.cummax(positions, axis=1), wanted)
    columns = jnp.minimum(columns, positions.shape[1] - 1)
    return columns, (jnp.take_along_axis(positions, columns, axis=1) == wanted) & (wanted >= 0)


def _by_key(weights: Array, keys: Int[Array, "batch seq stored"], key_positions: Int[Array, "batch keys"]) -> Array:
    """Weights `[batch, seq, heads, stored]` over a store's slots as `[batch, heads, seq, keys]`."""
    columns, found = find_columns(key_positions, keys.max(1))

    def row(weights: Array, columns: Array) -> Array:
        empty = jnp.zeros((*weights.shape[:2], key_positions.shape[1]), weights.dtype)
        return empty.at[:, :, columns].add(weights, mode="drop")

    return jax.vmap(row)(weights, jnp.where(found, columns, key_positions.shape[1])).swapaxes(1, 2)


@program(static_argnums=(4, 5, 6))
def _capture(
    params: Params,
    inputs: Array,
    mask: Array,
    cache: Cache | None,
    spec: ArchSpec,
    output: Output,
    names: tuple[str, ...],
) -> Capture:
    before = 0 if cache is None else cache.lengths[:, None]
    key_positions = positions = jnp.where(mask, before + jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1, -1)
    result, cache, seen = step_and_capture(params, inputs, mask, cache, spec, output, names)
    if cache is not None:
        slots = jnp.arange(cache.max_len, dtype=jnp.int32)[None]
        key_positions = jnp.where(slots < cache.lengths[:, None], slots, -1)

    def laid_out(name: str) -> Array:
        value = jnp.where(jnp.expand_dims(mask, range(2, seen[name].ndim)), seen[name], 0)
        if not name.endswith(WEIGHTS):
            return value
        return _by_key(value, jnp.where(mask[:, :, None], seen[name + KEYS], -1), key_positions)

    activations = {name: laid_out(name) for name in names}
    return Capture(result if output == "logits" else None, cache, activations, positions, key_positions)


def _trimmed(run: Capture, length: int) -> Capture:
    """Without the padding of a length's bucket."""
    keys = slice(length if run.cache is None else None)
    activations = {
        name: value[:, :, :length, keys] if name.endswith(WEIGHTS) else value[:, :length]
        for name, value in run.activations.items()
    }
    logits = None if run.logits is None else run.logits[:, :length]
    return Capture(logits, run.cache, activations, run.positions[:, :length], run.key_positions[:, keys])


def capture(
    params: Params,
    tokens: Any,
    names: str | Iterable[str],
    cache: Cache | None = None,
    *,
    spec: ArchSpec | None = None,
    mask: Any = None,
    embeds: Float[Array, "batch seq hidden"] | None = None,
    logits: bool = True,
) -> Capture:
    """`forward`, which also keeps the named activations, such as "layers.3.resid" or "layers.*.attn_weights".

    They are float32, as patches leave them, and zero at padding. `logits=False` skips the head.
    """
    spec = resolve_spec(params, spec)
    names = tuple(expand(names, site_names(spec), "activation"))
    inputs, mask = checked_inputs(spec, tokens, embeds, mask)
    if cache is not None:
        checks.check_cache(cache, params, spec, inputs.shape[0])
        if not is_tracing():
            if cache.lengths.is_deleted():
                raise CombsError("this cache was given up with donate=True; capture from the one that was returned")
            check_room(cache, spec, mask.sum(1))
    output = "logits" if logits and spec.head != "absent" else "hidden"
    run = _capture(params, *bucketed(inputs, mask), cache, spec, output, names)
    return run if run.positions.shape == mask.shape else _trimmed(run, mask.shape[1])


def final_norm(params: Params, resid: Float[Array, "*shape hidden"]) -> Float[Array, "*shape hidden"]:
    """A residual stream of any layer as the final-normed states that `unembed` takes: the logit lens."""
    spec = resolve_spec(params)
    return rms_norm(spec, checks.float_array(resid, None, spec, "resid"), params.final_norm)
