"""Running a plan's packs, with the host always ahead of the device."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from combs_jax.cache.state import default_dtype, empty_cache
from combs_jax.cache.store import Span, Store
from combs_jax.evaluation.packs import Move, Plan
from combs_jax.model.decoder import look_up, run_layers
from combs_jax.params import Params
from combs_jax.progress import progress
from combs_jax.sharding.programs import program

Label = TypeVar("Label")
UNFETCHED = 32  # results that stay on the device, so that fetching one does not leave it idle


@program(donate_argnames="stores")
def _run_pack(
    params: Params, stores: tuple[Store, ...], tokens: Int[Array, "rows length"], span: Span, rope_lengths: Array
) -> tuple[Float[Array, "tokens hidden"], tuple[Store, ...]]:
    states, stores = run_layers(params, params.spec, look_up(params, params.spec, tokens), stores, span, rope_lengths)
    return states.reshape(-1, states.shape[-1]), stores


@program(donate_argnames="stores")
def _move_slots(stores: tuple[Store, ...], move: Move) -> tuple[Store, ...]:
    def moved(store: Store) -> Store:
        kv = store.pick(store.data, move.span, move.sources)  # type: ignore[arg-type]
        store, kv = lax.optimization_barrier((store, kv))  # read first, so that the write can be in place
        return store.write(move.span, kv)

    return tuple(map(moved, stores))


def _empty_stores(params: Params, plan: Plan) -> tuple[Store, ...]:
    if not plan.slots:
        return ()
    return empty_cache(params.final_norm, params.spec, plan.rows, plan.slots, 0, default_dtype(params), False).layers


def stream_states(models: Sequence[Params], plan: Plan, show_progress: bool) -> Iterator[list[Array]]:
    """For each pack, each model's final-normed states `[plan.size, hidden]`, which may still be on their way."""
    stores = [_empty_stores(params, plan) for params in models]
    earlier: list[Array] = []
    with progress("evaluating", plan.tokens, "token", show_progress) as bar:
        for pack in plan.packs():
            states = []
            for index, params in enumerate(models):
                for move in pack.moves:
                    stores[index] = _move_slots(stores[index], move)
                result, stores[index] = _run_pack(params, stores[index], pack.tokens, pack.span, pack.rope_lengths)
                states.append(result)
            yield states
            jax.block_until_ready(earlier)  # a whole pack is queued behind these; waiting keeps the bar truthful
            earlier = states
            bar.update(int(pack.span.count.sum()))


def cut(groups: np.ndarray, most_groups: int, most_items: int) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Cuts items that are sorted by group into runs within both limits.

    Gives each run, its groups, and for each of its items the index of its group among those.
    """
    names, ranks = np.unique(groups, return_inverse=True)
    first = 0
    while first < len(groups):
        last = min(first + most_items, int(np.searchsorted(ranks, ranks[first] + most_groups)))
        yield slice(first, last), names[ranks[first] : ranks[last - 1] + 1], ranks[first:last] - ranks[first]
        first = last


def items_by_pack(plan: Plan, order: np.ndarray) -> list[np.ndarray]:
    """Splits indices into `plan.places`, which are sorted by pack, into those of each pack."""
    return np.split(order, np.bincount(plan.places // plan.size).cumsum()[:-1])


def fetched(results: Iterable[tuple[Label, Any]]) -> Iterator[tuple[Label, Any]]:
    """Labelled results, brought to the host well after they were queued."""
    waiting: collections.deque[tuple[Label, Any]] = collections.deque()

    def oldest() -> tuple[Label, Any]:
        label, result = waiting.popleft()
        return label, jax.tree.map(np.asarray, result)

    for label, result in results:
        waiting.append((label, jax.copy_to_host_async(result)))
        if len(waiting) > UNFETCHED:
            yield oldest()
    while waiting:
        yield oldest()
