"""Patches: changes to activations that the params carry, so that every function that takes params obeys them."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from combs_jax.errors import CombsError
from combs_jax.model.taps import WEIGHTS, Patch, Place, site_names
from combs_jax.params import Params, resolve_spec
from combs_jax.research.arguments import expand
from combs_jax.research.capturing import Capture, find_columns


@struct.dataclass
class EachToken:
    """A user's function of one token. It never sees rows or columns, which each caller arranges in its own way."""

    function: Callable[..., Array]  # a pytree
    rows = 1

    def __call__(self, x: Array, place: Place) -> Array:
        def one(value: Array, *where: Array) -> Array:
            result = self.function(value, *where)
            if (got := getattr(result, "shape", type(result).__name__)) != value.shape:
                raise CombsError(
                    f"a patch at {place.site} takes one token's activation, of shape {value.shape}, and must return "
                    f"an array of that shape, not {got}"
                )
            return jnp.asarray(result, value.dtype)

        return jax.vmap(jax.vmap(one))(x, place.positions, *(() if place.keys is None else (place.keys,)))


@struct.dataclass
class Replacement:
    """Another run's activations, for the tokens that stand at the same positions."""

    values: Array
    positions: Int[Array, "rows n"]
    key_positions: Int[Array, "rows keys"] | None
    chosen: Bool[Array, "rows n"] | None
    active: Bool[ArrayLike, ""]  # whether this layer is selected: data, so that a sweep over layers compiles once
    heads: Int[Array, " m"] | None

    @property
    def rows(self) -> int:
        return self.positions.shape[0]

    def __call__(self, x: Array, place: Place) -> Array:
        def pick(array: Array, columns: Array, axis: int) -> Array:
            return jnp.take_along_axis(array, jnp.expand_dims(columns, range(2, array.ndim)), axis=axis)

        def find(positions: Array, wanted: Array) -> tuple[Array, Array]:
            return find_columns(jnp.broadcast_to(positions, (len(x), positions.shape[1])), wanted)

        columns, found = find(self.positions, place.positions)
        found &= self.active if self.chosen is None else self.active & pick(self.chosen, columns, 1)
        if place.keys is None or self.key_positions is None:
            values = pick(self.values, columns, 1)
        else:
            keys, held = find(self.key_positions, place.keys.max(1))
            values = jnp.take_along_axis(pick(self.values.swapaxes(1, 2), columns, 1), keys[:, None, None], axis=3)
            values = jnp.where(held[:, None, None], values, 0)
        if values.shape != x.shape:
            raise CombsError(
                f"the activations captured at {place.site} have the shape {values.shape[2:]} for each token, and this "
                f"model's have {x.shape[2:]}; capture them from a model of the same sizes"
            )
        found = found[:, :, None]
        if self.heads is not None:
            found &= jnp.isin(jnp.arange(x.shape[2]), self.heads)[None, None]
        return jnp.where(jnp.expand_dims(found, range(3, x.ndim)), values, x)


def _check_range(what: str, indices: Any, count: int) -> None:
    if isinstance(indices, np.ndarray) and (bad := (indices < 0) | (indices >= count)).any():
        raise CombsError(f"there is no {what} {indices[bad][0]}; they are numbered from 0 to {count - 1}")


def _replacement(run: Capture, name: str, layer_count: int) -> Replacement:
    values, weights = run[name], name.endswith(WEIGHTS)
    active: Any = np.True_
    if run.heads is not None:
        if values.ndim != 4:
            raise CombsError(f"{name} has no heads to select; q, k, v, {WEIGHTS} and attn_heads have")
        _check_range(f"head of {name} numbered", run.heads, values.shape[1 if weights else 2])
    if run.layers is not None:
        if not name.startswith("layers."):
            raise CombsError(f"{name} lies in no layer, so layers= cannot select it")
        _check_range("layer", run.layers, layer_count)
        active = (run.layers == int(name.split(".")[1])).any()
    return Replacement(values, run.positions, run.key_positions if weights else None, run.chosen, active, run.heads)


def _each_token(function: Any, name: str) -> EachToken:
    arguments = ("weights", "position", "key_positions") if name.endswith(WEIGHTS) else ("x", "position")
    form = f"a function of ({', '.join(arguments)})"
    if not callable(function):
        raise CombsError(
            f"the patch at {name} must be {form}, steer(vector), or a whole run from capture, "
            f"not a {type(function).__name__}"
        )
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise CombsError(f"the patch at {name} must be {form}: {error}") from None
    except ValueError:  # it has no signature to check
        pass
    return EachToken(Partial(function) if jax.tree_util.all_leaves([function]) else function)


def patch(params: Params, patches: Mapping[str, Callable[..., Array] | Capture]) -> Params:
    """Params that change the named activations in every call, after any patches that they carry already.

    A patch is a function of one token, `(x, position) -> x`, or a `Capture`, whose activations replace those at the
    same positions. Bind arrays with `jax.tree_util.Partial`: then a change in them compiles nothing.
    """
    spec = resolve_spec(params)
    if not isinstance(patches, Mapping):
        raise CombsError(f"patches must be a dict from names to patches, not a {type(patches).__name__}")
    chains, valid = dict(params.patches or {}), site_names(spec)
    for pattern, change in patches.items():
        for name in expand(pattern, valid, "activation"):
            made: Patch = (
                _replacement(change, name, len(spec.layers))
                if isinstance(change, Capture)
                else _each_token(change, name)
            )
            chains[name] = (*chains.get(name, ()), made)
    return dataclasses.replace(params, patches=chains or None)


def unpatch(params: Params) -> Params:
    """The params without their patches."""
    resolve_spec(params)
    return dataclasses.replace(params, patches=None)


def _add(vector: Array, start: Array, x: Array, position: Array) -> Array:
    if vector.shape != x.shape:
        raise CombsError(
            f"a steering vector must have the shape of one token's activation, {x.shape}, not {vector.shape}"
        )
    return jnp.where(position >= start, x + vector, x)


def steer(vector: ArrayLike, *, start: ArrayLike = 0) -> Callable[..., Array]:
    """A patch that adds `vector` to the activation of every token from position `start` on."""
    return Partial(_add, jnp.asarray(vector, jnp.float32), start)
