"""Running the head at scored tokens alone, a few rows of logits at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Array, Int

from combs_jax.evaluation.packs import Plan, filled, fitting, plan_packs
from combs_jax.evaluation.streaming import cut, fetched, items_by_pack, stream_states
from combs_jax.kernels.dispatch import on_cpu
from combs_jax.model.logprobs import head_logprobs, head_rows
from combs_jax.params import Params
from combs_jax.sharding.programs import program

TARGETS_PER_ROW = 8  # on average, at most: one row of logits serves every choice that follows the same prefix

# From the models, their final states, each target's row in those, and the targets: arrays with a value a target.
Measure: TypeAlias = Callable[..., tuple[Array, ...]]


class Passage(NamedTuple):
    """Token ids, of which the last `scored` are predicted. At least one id comes before those."""

    ids: Int[np.ndarray, " length"]
    scored: int


@program(static_argnums=0)
def _run_head(
    measure: Measure, models: Sequence[Params], states: Sequence[Array], places: Array, rows: Array, targets: Array
) -> tuple[Array, ...]:
    return measure(models, [x[places] for x in states], rows, targets)


def target_logprobs(
    models: Sequence[Params], states: Sequence[Array], rows: Array, targets: Array
) -> tuple[Array, ...]:
    """The `Measure` of one model: each target's log-probability, and whether it is the first choice."""
    return head_logprobs(models[0], models[0].spec, states[0], rows, targets)


def _queue_heads(
    measure: Measure, models: Sequence[Params], plan: Plan, targets: np.ndarray, progress: bool
) -> Iterator[tuple[np.ndarray, Any]]:
    packs = items_by_pack(plan, np.argsort(plan.places, kind="stable"))
    sizes = (16, 128) if on_cpu() else (128, head_rows(models[0].spec) // len(models))
    rows_wanted = 1 + np.count_nonzero(np.diff(plan.places[np.concatenate(packs)]))
    height = fitting(sizes, rows_wanted / len(packs))
    width = height * TARGETS_PER_ROW
    for states, items in zip(stream_states(models, plan, progress), packs, strict=True):
        for run, places, rows in cut(plan.places[items] % plan.size, height, width):
            indices = filled(places, height), filled(rows, width), filled(targets[items[run]], width)
            yield items[run], _run_head(measure, models, states, *indices)


def measure_targets(
    measure: Measure, models: Sequence[Params], passages: Sequence[Passage], progress: bool
) -> list[np.ndarray]:
    """Each of `measure`'s results for every scored token, passage after passage. Each passage must have one."""
    inputs, counts = [ids[:-1] for ids, _ in passages], [scored for _, scored in passages]
    plan = plan_packs(models, inputs, counts)
    targets = np.concatenate([ids[-scored:] for ids, scored in passages])
    columns: list[np.ndarray] = []
    for items, results in fetched(_queue_heads(measure, models, plan, targets, progress)):
        columns = columns or [np.empty(len(targets), result.dtype) for result in results]
        for column, result in zip(columns, results, strict=True):
            column[items] = result[: len(items)]
    return columns


def passage_logprobs(params: Params, passages: Sequence[Passage], progress: bool) -> list[tuple[np.ndarray, bool]]:
    """For each passage, its scored tokens' log-probabilities, and whether greedy decoding would give them all."""
    logprobs, greedy = np.zeros(0, np.float32), np.zeros(0, bool)
    if scored := [passage for passage in passages if passage.scored]:
        logprobs, greedy = measure_targets(target_logprobs, [params], scored, progress)
    ends = np.cumsum([passage.scored for passage in passages], dtype=int).tolist()
    spans = [slice(end - passage.scored, end) for passage, end in zip(passages, ends, strict=True)]
    return [(logprobs[span], bool(greedy[span].all())) for span in spans]
