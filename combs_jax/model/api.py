"""The public model functions: checks, length buckets and compiled programs around `step`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from combs_jax.cache.state import Cache, check_room, with_known_lengths
from combs_jax.errors import CombsError
from combs_jax.model import inputs as checks
from combs_jax.model.decoder import head, look_up
from combs_jax.model.step import Output, poisoned, step
from combs_jax.params import Params, resolve_spec
from combs_jax.sharding.programs import Program, program
from combs_jax.spec import ArchSpec
from combs_jax.tracing import is_tracing

Ids: TypeAlias = Any  # nested lists, a NumPy array or a JAX array

BUCKETS = (1, 16, 32, 64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
CHUNK_TOKENS = 16384  # over all rows: a longer input goes through a cache in chunks, which bounds its activations

_step = Program(step, static_argnames=("spec", "output"))
_step_in_place = Program(step, static_argnames=("spec", "output"), donate_argnames="cache")


def _token_step(
    params: Params, ids: Array, mask: Array | None, cache: Cache, *, spec: ArchSpec, output: Output
) -> tuple[Array, Cache | None]:
    """`step` for one unchecked id a row. A bad one fails every row, so that none of them takes a token."""
    ids = ids.reshape(-1, 1)
    bad = checks.outside_vocabulary(ids, spec).any(where=mask)
    return step(params, jnp.where(bad, -1, ids), mask, cache, spec=spec, output=output)


_token = Program(_token_step, few_rows=True, static_argnames=("spec", "output"))
_token_in_place = Program(_token_step, few_rows=True, static_argnames=("spec", "output"), donate_argnames="cache")


@program()
def _copy(cache: Cache) -> Cache:
    return jax.tree.map(jnp.copy, cache)


def bucket(length: int) -> int:
    """The padded length at which `length` tokens run."""
    if length <= BUCKETS[-1]:
        return next(size for size in BUCKETS if size >= length)
    grain = 2 ** ((length - 1).bit_length() - 2)
    return -(-length // grain) * grain


def _chunks(batch: int, length: int) -> Iterator[slice]:
    """Splits an input that has a cache, where it is long or its bucket would be largely padding."""
    longest, first = max(size for size in BUCKETS if size <= max(128, CHUNK_TOKENS // batch)), 0
    while first < length:
        size = min(length - first, longest)
        if size > 256 and bucket(size) > 1.25 * size:
            size = max(smaller for smaller in BUCKETS if smaller <= size)
        yield slice(first, first + size)
        first += size


def to_bucket(values: Any) -> Any:
    extra = bucket(values.shape[1]) - values.shape[1]
    widths = [(0, extra if axis == 1 else 0) for axis in range(values.ndim)]
    return (np if isinstance(values, np.ndarray) else jnp).pad(values, widths) if extra else values


def _run_chunks(
    params: Params, inputs: Any, mask: np.ndarray, cache: Cache | None, spec: ArchSpec, output: Output
) -> tuple[Array, Cache | None]:
    """Runs checked inputs at bucketed lengths, and uses up the cache."""
    batch, length = mask.shape
    if length > 1 and cache and cache.rope_lengths is None and spec.stretching_ropes:
        # Every chunk must see the length of the whole call, and may then cross longrope's boundary.
        pinned = dataclasses.replace(cache, rope_lengths=cache.lengths + mask.sum(1, dtype=np.int32))
        result, cache = _run_chunks(params, inputs, mask, pinned, spec, output)
        return result, cache and dataclasses.replace(cache, rope_lengths=None)
    if inputs.ndim == 2 and length > 1:
        inputs = np.asarray(inputs)
    results: list[Array] = []
    for chunk in _chunks(batch, length) if cache else [slice(0, length)]:
        size = chunk.stop - chunk.start
        part, real = (inputs, mask) if size == length else (inputs[:, chunk], mask[:, chunk])
        part_mask = None if size == 1 and real.all() else to_bucket(real)
        result, cache = _step_in_place(params, to_bucket(part), part_mask, cache, spec=spec, output=output)
        if output != "last":
            results.append(result if result.shape[1] == size else result[:, :size])
        else:
            results = [jnp.where(real.any(1, keepdims=True), result, results[0]) if results else result]
    return results[0] if len(results) == 1 else jnp.concatenate(results, axis=1), cache


def _run_token(
    params: Params, ids: Any, mask: np.ndarray, cache: Cache, spec: ArchSpec, output: Output, donate: bool
) -> tuple[Array, Cache]:
    """Runs one id a row. Reading ids waits for the step that chose them, so this step is queued before their check."""
    run, ids = _token_in_place if donate else _token, jax.copy_to_host_async(ids)
    result, after = run(params, ids, None if mask.all() else mask, cache, spec=spec, output=output)
    try:
        checks.check_real_ids(ids, mask, spec)
    except CombsError:
        if donate:  # the step changed nothing but `failed`, so the caller gets its arrays back
            vars(cache).update(vars(after), failed=after.failed & False)
        raise
    return result, after


def _call(
    output: Output,
    axes: tuple[str, ...],
    params: Params,
    tokens: Ids | None,
    cache: Cache | None,
    spec: ArchSpec | None,
    mask: Ids | None,
    embeds: Any,
    donate: bool,
) -> tuple[Array, Any]:
    spec = resolve_spec(params, spec)
    inputs, mask = checks.model_inputs(spec, tokens, embeds, mask, axes)
    if cache is not None:
        checks.check_cache(cache, params, spec, inputs.shape[0])
    shape = (inputs.shape[0], inputs.shape[1] if len(axes) == 2 else 1)

    def as_rows(values: Any) -> Any:  # on the device this is a program of its own, which a token's step does without
        return values if len(axes) == 2 else values[:, None]

    if is_tracing():
        mask = None if mask is None else as_rows(mask != 0)
        return _step(params, as_rows(inputs), mask, cache, spec=spec, output=output)
    mask = checks.host_mask(mask, shape)

    def run_checked(cache: Cache | None) -> tuple[Array, Any]:
        if embeds is None:
            checks.check_real_ids(inputs, mask, spec)
        cache = cache if donate or cache is None else _copy(cache)
        return _run_chunks(params, as_rows(inputs), mask, cache, spec, output)

    if cache is None:
        return run_checked(None)
    lengths = check_room(cache, spec, mask.sum(1))
    if embeds is None and shape[1] == 1:
        result, after = _run_token(params, inputs, mask, cache, spec, output, donate)
    else:
        result, after = run_checked(cache)
    return result, with_known_lengths(after, lengths)


def forward(
    params: Params,
    tokens: Ids | None,
    cache: Cache | None = None,
    *,
    spec: ArchSpec | None = None,
    mask: Ids | None = None,
    embeds: Float[Array, "batch seq hidden"] | None = None,
    donate: bool = False,
) -> tuple[Float[Array, "batch seq vocab"], Any]:
    """Float32 logits for `[batch, seq]` tokens, and the cache with those tokens appended, or None without one.

    `mask` is 1 for real tokens and 0 for padding, which takes no slot. `embeds` replaces the embedding look-up, with
    `tokens=None`. `donate=True` gives up the cache that is passed in, which saves copying it.
    """
    return _call("logits", ("batch", "seq"), params, tokens, cache, spec, mask, embeds, donate)


def prefill(
    params: Params,
    tokens: Ids | None,
    cache: Cache | None = None,
    *,
    spec: ArchSpec | None = None,
    mask: Ids | None = None,
    embeds: Float[Array, "batch seq hidden"] | None = None,
    donate: bool = False,
) -> tuple[Float[Array, "batch vocab"], Any]:
    """As `forward`, but computes only the logits of each row's last real token."""
    return _call("last", ("batch", "seq"), params, tokens, cache, spec, mask, embeds, donate)


def decode(
    params: Params,
    tokens: Ids | None,
    cache: Cache | None = None,
    *,
    spec: ArchSpec | None = None,
    mask: Ids | None = None,
    embeds: Float[Array, "batch hidden"] | None = None,
    donate: bool = False,
) -> tuple[Float[Array, "batch vocab"], Any]:
    """As `prefill`, for one token a row: `tokens` and `mask` are `[batch]`."""
    return _call("last", ("batch",), params, tokens, cache, spec, mask, embeds, donate)


def hidden_states(
    params: Params,
    tokens: Ids | None,
    cache: Cache | None = None,
    *,
    spec: ArchSpec | None = None,
    mask: Ids | None = None,
    embeds: Float[Array, "batch seq hidden"] | None = None,
    donate: bool = False,
) -> tuple[Float[Array, "batch seq hidden"], Any]:
    """As `forward`, but stops at the final-normed states, which `unembed` turns into logits."""
    return _call("hidden", ("batch", "seq"), params, tokens, cache, spec, mask, embeds, donate)


@program(static_argnums=1)
def _embed(params: Params, spec: ArchSpec, tokens: Array) -> Array:
    return poisoned(look_up(params, spec, tokens), checks.outside_vocabulary(tokens, spec))


def embed(params: Params, tokens: Ids, *, spec: ArchSpec | None = None) -> Float[Array, "*shape hidden"]:
    """What `forward` feeds its first layer, the family's embedding scale included; `embeds=` takes it."""
    spec, tokens = resolve_spec(params, spec), checks.token_array(tokens, None)
    if not is_tracing():
        checks.check_ids(np.asarray(tokens), spec)
    return _embed(params, spec, tokens)


_unembed = Program(head, static_argnums=1)


def unembed(
    params: Params, states: Float[Array, "*shape hidden"], *, spec: ArchSpec | None = None
) -> Float[Array, "*shape vocab"]:
    """Float32 logits from final-normed states."""
    spec = resolve_spec(params, spec)
    return _unembed(params, spec, checks.float_array(states, None, spec, "states"))
