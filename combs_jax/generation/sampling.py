"""From logits to a token, with transformers' meaning of each rule and without sorting the vocabulary."""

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


def _blocks(scores: Float[Array, " n"], size: int) -> Float[Array, "blocks size"]:
    return jnp.pad(scores, (0, -scores.shape[0] % size), constant_values=-jnp.inf).reshape(-1, size)


def _kth_of_few(scores: Float[Array, " vocab"], k: Array) -> Array:
    """The k largest scores lie in the k blocks with the largest maxima, so only short lists are ever sorted."""
    for size in (128, 8):
        if scores.shape[0] > SMALL_K * size:
            blocks = _blocks(scores, size)
            scores = blocks[lax.top_k(blocks.max(1), SMALL_K)[1]].ravel()
    return lax.top_k(scores, min(SMALL_K, scores.shape[0]))[0][k - 1]


def _kth_of_many(scores: Float[Array, " vocab"], k: Array) -> Array:
    """Finds the k-th largest score bit by bit. No score is positive, so the bits of their sizes order them."""
    sizes = lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)

    def next_bit(index: Array, found: Array) -> Array:
        trial = found | (jnp.int32(2**30) >> index.astype(jnp.int32))
        return jnp.where((sizes < trial).sum() < k, trial, found)

    return -lax.bitcast_convert_type(lax.fori_loop(0, 31, next_bit, jnp.int32(0)), jnp.float32)


def _draw(key: Array, scores: Float[Array, " vocab"], floor: Array, rules: Sampling) -> Array:
    """A token by the softmax of the scores from `floor` up, where the largest score is 0.

    Top-p needs no threshold: a candidate is in the nucleus if the tokens above it weigh less than top_p. The first
    such candidate is an exact draw. If there is none, the next round draws only from above the best of them.
    """
    blocks = _blocks(scores, BLOCK)
    weights = jnp.where(blocks >= floor, jnp.exp(blocks), 0)
    nucleus = jnp.where(rules.top_p < 1, rules.top_p * weights.sum(), jnp.inf)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, least, turn = state
        noise = jax.random.gumbel(jax.random.fold_in(key, turn), (CANDIDATES, len(blocks) + BLOCK), jnp.float32)
        masses = jnp.where(blocks >= least, jnp.exp(blocks), 0).sum(1)
        block = (jnp.log(masses)[None] + noise[:, BLOCK:]).argmax(1)
        inside = blocks[block]
        offset = jnp.where(inside >= least, inside + noise[:, :BLOCK], -jnp.inf).argmax(1)
        drawn = blocks[block, offset]
        above = jnp.stack([jnp.where(blocks > score, jnp.exp(blocks), 0).sum() for score in drawn])
        accepted = ~(above >= nucleus) | (above == 0)
        token = jnp.where(accepted.any(), (block * BLOCK + offset)[accepted.argmax()], -1)
        return token.astype(jnp.int32), jnp.nextafter(drawn.max(), jnp.float32(0)), turn + 1

    start = (jnp.int32(-1), jnp.maximum(floor, jnp.log(rules.min_p)), jnp.int32(0))
    return lax.while_loop(lambda state: state[0] < 0, attempt, start)[0]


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


def _sampled(logits: Array, history: History, stream: Array, rules: Sampling) -> Array:
    logits = _by_user(_penalized(logits, history, rules.penalty), history, rules)
    best, k = _best(logits), rules.top_k
    scores = (logits - logits[best]) / jnp.where(rules.temperature > 0, rules.temperature, 1)
    way = jnp.where((k == 0) | (k >= len(logits)), 0, jnp.where(k <= SMALL_K, 1, 2))
    floor = lax.switch(way, [lambda *_: jnp.float32(-jnp.inf), _kth_of_few, _kth_of_many], scores, k)
    key = jax.random.fold_in(jax.random.wrap_key_data(stream, impl="threefry2x32"), history.length)
    return jnp.where((rules.temperature == 0) | (best == BROKEN), best, _draw(key, scores, floor, rules))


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
    greedy, sampled = (jax.vmap(way, in_axes=(0, 0, 0, None)) for way in (_greedy, _sampled))
    with jax.named_scope("sampling"):
        if is_argmax is None:
            return lax.cond(rules.is_argmax, greedy, sampled, logits, history, streams, rules)
        return (greedy if is_argmax else sampled)(logits, history, streams, rules)
