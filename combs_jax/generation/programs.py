"""The two decoder programs of generation. `prefill` stores a prompt but for its last token, and `decode` does the rest.

Speculation needs no rule of its own. The model chooses each token as it would without a draft, with that position's
random numbers, and a guess is kept only if it is that token.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from combs_jax.cache.store import Span, Store
from combs_jax.generation import ngram
from combs_jax.generation.sampling import BROKEN, History, Sampling, choose
from combs_jax.kernels.dispatch import on_cpu
from combs_jax.model.decoder import head, look_up, run_layers
from combs_jax.params import Params
from combs_jax.sharding.programs import by_rows, program

Stores: TypeAlias = tuple[Store, ...]


class Lanes(NamedTuple):
    """The sequences being decoded. They stay on the device, so a call can be queued before the last one is read."""

    tokens: Int[Array, "lanes slots"]
    lengths: Int[Array, " lanes"]  # the last of these tokens is not in the cache yet
    live: Bool[Array, " lanes"]


class Orders(NamedTuple):
    """What the host says about each lane of one call."""

    sources: Int[Array, " width"]  # the lane in the last call, or -1 for one that starts from `fresh`
    fresh: Lanes
    limits: Int[Array, " width"]  # the length at which to stop
    prompt_lengths: Int[Array, " width"]
    streams: UInt32[Array, "width 2"]
    rows: Int[Array, " width"] | None
    table: Int[Array, "width pages"] | None


class Harvest(NamedTuple):
    """What one call generated."""

    counts: Int[Array, " width"]
    tokens: Int[Array, "width most"]
    logprobs: Float[Array, "width most"] | None


class Mode(NamedTuple):
    """What `decode` is compiled for."""

    most_steps: int
    stride: int  # steps between two looks at whether to go on
    guesses: int  # drafted tokens a step
    is_argmax: bool | None
    logprobs: bool


class _State(NamedTuple):
    stores: tuple[Stores, ...]  # of the model, then of the draft model
    lanes: Lanes
    logprobs: Float[Array, "width slots"] | None
    steps: Int[Array, ""]


def _run(params: Params, stores: Stores, tokens: Array, span: Span, rope_lengths: Array) -> tuple[Array, Stores]:
    embed = params.embed
    if on_cpu():  # or JAX 0.10 converts the whole table to float32 ahead of the loop, at every call
        embed, tokens = lax.optimization_barrier((embed, tokens))
    x = look_up(dataclasses.replace(params, embed=embed), params.spec, tokens.clip(0, params.spec.vocab_size - 1))
    return run_layers(params, params.spec, x, stores, span, rope_lengths)


@program(donate_argnames="stores")
def prefill(
    params: Params, stores: Stores, tokens: Int[Array, "rows piece"], span: Span, rope_lengths: Int[Array, " rows"]
) -> Stores:
    return _run(params, stores, tokens, span, rope_lengths[:, None])[1]


def _window(values: Array, first: Int[Array, " width"], count: int) -> Array:
    return jnp.take_along_axis(values, first[:, None] + jnp.arange(count)[None], axis=1, mode="clip")


def _put(values: Array, first: Int[Array, " width"], new: Array) -> Array:
    rows, slots = jnp.arange(len(values))[:, None], first[:, None] + jnp.arange(new.shape[1])[None]
    return values.at[rows, slots].set(new, mode="drop", unique_indices=True)


@dataclasses.dataclass(frozen=True)
class _Stepper:
    """The kinds of step, with what stays the same throughout a call."""

    models: tuple[Params, ...]
    orders: Orders
    rules: Sampling
    stop_ids: Int[Array, " stops"]
    mode: Mode

    def predict(self, params: Params, stores: Stores, lanes: Lanes, size: int) -> tuple[Array, Array, Array, Stores]:
        """Feeds each lane's last token and `size - 1` guesses. Gives the logits and choice after each, and how many."""
        orders, vocab = self.orders, self.models[0].spec.vocab_size
        count = jnp.where(lanes.live, (orders.limits - lanes.lengths).clip(0, size), 0)
        span = Span(jnp.where(count > 0, lanes.lengths - 1, 0), count, orders.rows, orders.table)
        lengths = span.slots(size) + 1
        states, stores = _run(params, stores, _window(lanes.tokens, span.start, size), span, lengths)
        logits = by_rows(head(params, params.spec, states))[..., :vocab]  # gathered once, not by each sampling rule
        logits = jnp.pad(logits, ((0, 0), (0, 0), (0, vocab - logits.shape[2])), constant_values=-jnp.inf)
        each = functools.partial(jnp.repeat, repeats=size, axis=0)
        history = History(each(lanes.tokens), lengths.ravel(), each(orders.prompt_lengths))
        chosen = choose(logits.reshape(-1, vocab), history, each(orders.streams), self.rules, self.mode.is_argmax)
        return logits, chosen.reshape(-1, size), count, stores

    def step(self, state: _State, guesses: int = 0) -> _State:
        """One pass of the model. The guesses stand in `lanes.tokens`, past each lane's length."""
        lanes, logprobs = state.lanes, state.logprobs
        logits, chosen, taken, stores = self.predict(self.models[0], state.stores[0], lanes, guesses + 1)
        stops = (chosen[..., None] == self.stop_ids[None, None]).any(-1) | (chosen == BROKEN)
        if guesses:
            agreed = (chosen[:, :-1] == _window(lanes.tokens, lanes.lengths, guesses)) & ~stops[:, :-1]
            taken = jnp.minimum(taken, 1 + jnp.cumprod(agreed, axis=1).sum(1, dtype=jnp.int32))
        if logprobs is not None:
            picked = jnp.take_along_axis(logits, chosen[..., None], axis=2)[..., 0]
            logprobs = _put(logprobs, lanes.lengths, picked - jax.nn.logsumexp(logits, axis=2))
        lengths = lanes.lengths + taken
        live = lanes.live & ~_window(stops, taken - 1, 1)[:, 0] & (lengths < self.orders.limits)
        lanes = Lanes(_put(lanes.tokens, lanes.lengths, chosen), lengths, live)
        return _State((stores, *state.stores[1:]), lanes, logprobs, state.steps + 1)

    def step_with_draft(self, state: _State) -> _State:
        def draft(ahead: Array, carried: tuple[Stores, Array]) -> tuple[Stores, Array]:
            lanes = Lanes(carried[1], state.lanes.lengths + ahead.astype(jnp.int32), state.lanes.live)
            _, chosen, _, stores = self.predict(self.models[1], carried[0], lanes, 1)
            return stores, _put(lanes.tokens, lanes.lengths, chosen)

        # The last turn only stores the last guess, for the case that all are kept.
        stores, tokens = lax.fori_loop(0, self.mode.guesses + 1, draft, (state.stores[1], state.lanes.tokens))
        state = state._replace(stores=(state.stores[0], stores), lanes=state.lanes._replace(tokens=tokens))
        return self.step(state, self.mode.guesses)

    def steps_with_ngrams(self, state: _State, goes_on: Callable[[_State], Array]) -> _State:
        """Plain steps while most lanes have no guess worth checking, then longer steps while they have one."""

        def promising(state: _State) -> Array:
            tokens, lengths, live = state.lanes
            return 2 * (ngram.guess(tokens, lengths, 1)[1] & live).sum() >= live.sum()

        def checked(state: _State) -> _State:
            tokens, lengths, live = state.lanes
            tokens = _put(tokens, lengths, ngram.guess(tokens, lengths, self.mode.guesses)[0])
            return self.step(state._replace(lanes=Lanes(tokens, lengths, live)), self.mode.guesses)

        state = lax.while_loop(lambda state: goes_on(state) & ~promising(state), self.step, state)
        return lax.while_loop(lambda state: goes_on(state) & promising(state), checked, state)


@program(few_rows=True, static_argnames="mode", donate_argnames="stores")
def decode(
    models: tuple[Params, ...],
    stores: tuple[Stores, ...],
    lanes: Lanes,
    orders: Orders,
    rules: Sampling,
    stop_ids: Int[Array, " stops"],
    steps: Int[Array, ""],
    mode: Mode,
) -> tuple[tuple[Stores, ...], Lanes, Harvest]:
    """Runs `steps` steps, or until no lane is live. Each step gives every live lane at least one token."""
    stepper, spare = _Stepper(models, orders, rules, stop_ids, mode), len(lanes.live) - len(orders.sources)

    def starting(old: Array, fresh: Array) -> Array:
        return jnp.where(jnp.expand_dims(orders.sources < 0, range(1, old.ndim)), fresh, old[orders.sources])

    def goes_on(state: _State) -> Array:
        return (state.steps < steps) & state.lanes.live.any()

    def turn(state: _State) -> _State:
        if len(models) > 1:
            return stepper.step_with_draft(state)
        if mode.guesses:
            return stepper.steps_with_ngrams(state, goes_on)
        return lax.fori_loop(0, mode.stride, lambda _, state: stepper.step(state), state)

    first = jax.tree.map(starting, lanes, orders.fresh)
    logprobs = jnp.zeros(first.tokens.shape, jnp.float32) if mode.logprobs else None
    stores, last, logprobs, _ = lax.while_loop(goes_on, turn, _State(stores, first, logprobs, jnp.int32(0)))
    most = mode.most_steps * (mode.guesses + 1)
    new = jax.tree.map(lambda values: _window(values, first.lengths, most), (last.tokens, logprobs))
    lanes = jax.tree.map(lambda values: jnp.pad(values, [(0, spare)] + [(0, 0)] * (values.ndim - 1)), last)
    return stores, lanes, Harvest(last.lengths - first.lengths, *new)
