"""One traced call of the model: masks, cache bookkeeping and failed rows, around the decoder."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from combs_jax.cache.state import Cache, advance
from combs_jax.cache.store import Span
from combs_jax.model.decoder import head, look_up, run_and_capture
from combs_jax.model.inputs import outside_vocabulary
from combs_jax.model.taps import KEYS, check_rows
from combs_jax.params import Params
from combs_jax.spec import ArchSpec

Output = Literal["logits", "last", "hidden"]


def poisoned(values: Array, failed: Array) -> Array:
    """NaN where `failed`, as a product, so that gradients are NaN there too."""
    return values * jnp.expand_dims(jnp.where(failed, jnp.nan, 1.0), range(failed.ndim, values.ndim))


def _pick(values: Array, columns: Int[Array, "batch n"]) -> Array:
    return jnp.take_along_axis(values, jnp.expand_dims(columns, range(2, values.ndim)), axis=1, mode="clip")


def step(
    params: Params,
    inputs: Array,
    mask: Bool[Array, "batch seq"] | None,
    cache: Cache | None,
    *,
    spec: ArchSpec,
    output: Output,
) -> tuple[Array, Cache | None]:
    """Runs token ids `[batch, seq]` or embeddings `[batch, seq, hidden]`."""
    return step_and_capture(params, inputs, mask, cache, spec, output, ())[:2]


def step_and_capture(
    params: Params,
    inputs: Array,
    mask: Bool[Array, "batch seq"] | None,
    cache: Cache | None,
    spec: ArchSpec,
    output: Output,
    names: tuple[str, ...],
) -> tuple[Array, Cache | None, dict[str, Array]]:
    """`step`, and the activations that `names` ask for, each `[batch, seq, ...]` in the order of `inputs`."""
    batch, length = inputs.shape[:2]
    check_rows(params.patches, batch)
    count = jnp.full(batch, length, jnp.int32) if mask is None else mask.sum(1, dtype=jnp.int32)
    if mask is not None:  # the decoder takes each row's real tokens first
        rank = jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1
        columns = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32)[None], mask.shape)
        order = (
            jnp.zeros_like(columns)
            .at[jnp.arange(batch)[:, None], jnp.where(mask, rank, length)]
            .set(columns, mode="drop")
        )
        real = jnp.expand_dims(columns < count[:, None], range(2, inputs.ndim))
        inputs = jnp.where(real, _pick(inputs, order), 0)

    if inputs.ndim == 2:
        bad = outside_vocabulary(inputs, spec)
        failed, x = bad.any(1), look_up(params, spec, jnp.where(bad, 0, inputs))
    else:
        failed, x = jnp.zeros(batch, bool), inputs.astype(jnp.float32)

    span = Span(jnp.zeros_like(count), count)
    if cache is not None:
        cache, span = advance(cache, spec, count, failed)
        failed = cache.failed
    lengths = span.start + span.count
    if cache is not None and cache.rope_lengths is not None:
        lengths = cache.rope_lengths
    states, stores, seen = run_and_capture(
        params, spec, x, cache.layers if cache else (), span, lengths[:, None], names
    )
    seen = {name: value if mask is None else _pick(value, rank) for name, value in seen.items()}
    seen = {name: value if name.endswith(KEYS) else poisoned(value, failed) for name, value in seen.items()}

    if output == "last":
        states = _pick(states, count[:, None] - 1)[:, 0]
    elif mask is not None:
        states = _pick(states, rank)
    states = poisoned(states, failed)
    result = states if output == "hidden" else head(params, spec, states)
    return result, None if cache is None else dataclasses.replace(cache, layers=stores), seen
