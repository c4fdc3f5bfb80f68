"""From logits to a token, with transformers' meaning of each rule and without sorting the vocabulary."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from combs_jax.errors import CombsError, whole_number

BROKEN = -1  # stands for a token where the logits are NaN, or allow none
BLOCK = 256  # a draw picks a block of the vocabulary, then a token in it
CANDIDATES = 4  # drawn at a time for top-p
SMALL_K = 64  # top-k up to here takes one pass over the logits


class History(NamedTuple):
    """What a `logits_fn` knows of its sequence."""

    tokens: Int[Array, " slots"]  # the prompt and the tokens generated so far, then -1
    length: Int[Array, ""]  # how many those are
    prompt_length: Int[Array, ""]


class Sampling(NamedTuple):
    """The rules. Their values are data, so that changing one compiles nothing."""

    temperature: Any
    top_k: Any  # 0: off
    top_p: Any
    min_p: Any
    penalty: Any
    logits_fn: jax.tree_util.Partial | None

    @property
    def is_argmax(self) -> Any:
        return (self.temperature == 0) & (self.penalty == 1)


def _number(name: str, value: Any, default: float, least: float, most: float = math.inf) -> np.float32:
    value = default if value is None else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) <= min(most, 1e30):
        bounds = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise CombsError(f"{name} must be a number {bounds}, not {value!r}")
    return np.float32(value)


def sampling_rules(
    temperature: float | None = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    logits_fn: Callable[..., Any] | None = None,
) -> Sampling:
    """The checked rules. None switches a rule off."""
    if logits_fn is not None and not callable(logits_fn):
        raise CombsError(f"logits_fn must be a function of (logits, history), not a {type(logits_fn).__name__}")
    if logits_fn is not None and not isinstance(logits_fn, jax.tree_util.Partial):
        logits_fn = jax.tree_util.Partial(logits_fn)
    return Sampling(
        _number("temperature", temperature, 0, 0),
        np.int32(whole_number("top_k", 0 if top_k is None else top_k, 0)),
        _number("top_p", top_p, 1, 0, 1),
        _number("min_p", min_p, 0, 0, 1),
        _number("repetition_penalty", repetition_penalty, 1, 0.001),
        logits_fn,
    )


def _blocks(logits: Float[Array, " n"], size: int) -> Float[Array, "blocks size"]:
    return jnp.pad(logits, (0, -logits.shape[0] % size), constant_values=-jnp.inf).reshape(-1, size)


def _kth_of_few(logits: Float[Array, " vocab"], k: Array) -> Array:
    """The k largest logits lie in the k blocks with the largest maxima, so only short lists are ever sorted."""
    for size in (128, 8):
        if logits.shape[0] > SMALL_K * size:
            blocks = _blocks(logits, size)
            logits = blocks[lax.top_k(blocks.max(1), SMALL_K)[1]].ravel()
    return lax.top_k(logits, min(SMALL_K, logits.shape[0]))[0][k - 1]


def _kth_of_many(logits: Float[Array, " vocab"], k: Array) -> Array:
    """Finds the k-th largest logit bit by bit, among unsigned integers that are in the same order."""
    sign = jnp.uint32(2**31)

    def next_bit(index: Array, found: Array) -> Array:
        bits, trial = lax.bitcast_convert_type(logits, jnp.uint32), found | (sign >> index.astype(jnp.uint32))
        return jnp.where((jnp.where(bits < sign, bits | sign, ~bits) >= trial).sum() >= k, trial, found)

    found = lax.fori_loop(0, 32, next_bit, jnp.uint32(0))
    return lax.bitcast_convert_type(jnp.where(found < sign, ~found, found ^ sign), jnp.float32)


def _draw(key: Array, logits: Float[Array, " vocab"], top: Array, floor: Array, rules: Sampling, peel: bool) -> Array:
    """A token by the softmax of the logits from `floor` up, of which `top` is the largest.

    Top-p needs no threshold: a candidate is in the nucleus if the tokens above it weigh less than top_p. The first
    such candidate is an exact draw. If there is none, the next round draws only from above the best of them.
    `peel` takes the first round out of the loop, which is then seldom entered.
    """
    temperature = jnp.where(rules.temperature > 0, rules.temperature, 1)

    def scaled(values: Array) -> Array:
        return (values - top) / temperature

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (_, least, turn), blocks = state, _blocks(logits, BLOCK)

        def weights(kept: Array) -> Array:  # made anew in each pass over the logits, which costs less than storing them
            return jnp.where(kept, jnp.exp(scaled(blocks)), 0)

        noise = jax.random.gumbel(jax.random.fold_in(key, turn), (CANDIDATES, len(blocks) + BLOCK), jnp.float32)
        block = (jnp.log(weights(blocks >= least).sum(1))[None] + noise[:, BLOCK:]).argmax(1)
        inside = blocks[block]
        offset = jnp.where(inside >= least, scaled(inside) + noise[:, :BLOCK], -jnp.inf).argmax(1)
        drawn = blocks[block, offset]
        above = jnp.stack([weights(blocks > logit).sum() for logit in drawn])
        outside = (above >= rules.top_p * weights(blocks >= floor).sum()) & (above > 0) & (rules.top_p < 1)
        token = jnp.where(outside.all(), -1, (block * BLOCK + offset)[outside.argmin()])
        return token.astype(jnp.int32), jnp.nextafter(drawn.max(), top), turn + 1

    start = (jnp.int32(-1), jnp.maximum(floor, top + temperature * jnp.log(rules.min_p)), jnp.int32(0))
    return lax.while_loop(lambda state: state[0] < 0, attempt, attempt(start) if peel else start)[0]


def _penalized(logits: Float[Array, " vocab"], history: History, penalty: Array) -> Float[Array, " vocab"]:
    seen = logits[history.tokens]
    changed = jnp.where(seen < 0, seen * penalty, seen / penalty)
    return logits.at[history.tokens].set(changed, mode="drop", wrap_negative_indices=False)


def _by_user(logits: Float[Array, " vocab"], history: History, rules: Sampling) -> Float[Array, " vocab"]:
    if rules.logits_fn is None:
        return logits
    changed = rules.logits_fn(logits, history)
    if (shape := getattr(changed, "shape", None)) != logits.shape:
        raise CombsError(f"logits_fn must return logits of the shape that it is given, {logits.shape}, not {shape}")
    return jnp.minimum(changed.astype(jnp.float32), jnp.finfo(jnp.float32).max)  # +inf forces a token


def _best(logits: Float[Array, " vocab"]) -> Array:
    token = lax.argmax(logits, 0, jnp.int32)  # a NaN wins
    return jnp.where(logits[token] > -jnp.inf, token, BROKEN)


def _greedy(logits: Array, history: History, _: Array, rules: Sampling) -> Array:
    return _best(_by_user(logits, history, rules))


def _sampled(logits: Array, history: History, stream: Array, rules: Sampling, peel: bool) -> Array:
    logits = _by_user(_penalized(logits, history, rules.penalty), history, rules)
    best, k = _best(logits), rules.top_k
    way = jnp.where((k == 0) | (k >= len(logits)), 0, jnp.where(k <= SMALL_K, 1, 2))
    floor = lax.switch(way, [lambda *_: jnp.float32(-jnp.inf), _kth_of_few, _kth_of_many], logits, k)
    key = jax.random.fold_in(jax.random.wrap_key_data(stream, impl="threefry2x32"), history.length)
    drawn = _draw(key, logits, logits[best], floor, rules, peel)
    return jnp.where((rules.temperature == 0) | (best == BROKEN), best, drawn)


def choose(
    logits: Float[Array, "rows vocab"],
    history: History,
    streams: UInt32[Array, "rows 2"],
    rules: Sampling,
    is_argmax: bool | None,
) -> Int[Array, " rows"]:
    """Each row's next token. Its randomness depends on the row's stream and length alone.

    `is_argmax` is `rules.is_argmax` where that is known as the program is compiled. With None, the program branches.
    """
    slots = jnp.arange(history.tokens.shape[1])[None]
    history = history._replace(tokens=jnp.where(slots < history.length[:, None], history.tokens, -1))
    ways = _greedy, functools.partial(_sampled, peel=is_argmax is not None)
    greedy, sampled = (jax.vmap(way, in_axes=(0, 0, 0, None)) for way in ways)
    with jax.named_scope("sampling"):
        if is_argmax is None:
            return lax.cond(rules.is_argmax, greedy, sampled, logits, history, streams, rules)
        return (greedy if is_argmax else sampled)(logits, history, streams, rules)
