"""Continuous batching. Every decision follows from the requests and their tokens, never from timing."""

import dataclasses
from collections import deque
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from combs_jax.cache.edit import copy_pages
from combs_jax.cache.prefixes import common_prefix
from combs_jax.cache.state import empty_cache
from combs_jax.cache.store import Span, round_up
from combs_jax.errors import CombsError
from combs_jax.generation import programs
from combs_jax.generation.places import Place, Places
from combs_jax.generation.plan import Pace, Plan, pass_for_one
from combs_jax.generation.programs import Harvest, Lanes, Mode, Orders, Stores
from combs_jax.generation.requests import Request
from combs_jax.generation.sampling import BROKEN, Sampling
from combs_jax.generation.transcript import Generation, Reading, Transcript
from combs_jax.params import Params


@dataclasses.dataclass(frozen=True)
class Job:
    """What is to be done with each request of a call."""

    models: tuple[Params, ...]  # the model, then the draft model if there is one
    rules: Sampling
    reading: Reading
    guesses: int
    dtype: np.dtype  # of the cache
    pace: Pace


@dataclasses.dataclass(frozen=True)
class _Kept:
    job: Job
    plan: Plan
    stores: tuple[Stores, ...]
    request: Request  # its context is what the stores hold

    def suits(self, job: Job, plan: Plan) -> bool:
        same = [*map(id, job.models)] == [*map(id, self.job.models)] and job.dtype == self.job.dtype
        return same and plan.max_len <= self.plan.max_len


class PromptCache:
    """Keeps one sequence's cache from call to call, so that a prompt that continues it prefills only what is new."""

    def __init__(self) -> None:
        self.kept: _Kept | None = None


class Scheduler:
    """Moves requests from waiting to filling, ready and running, and reads what the device has generated."""

    def __init__(self, job: Job, plan: Plan, requests: list[Request], prompt_cache: PromptCache | None) -> None:
        self.job, self.prompt_cache = job, prompt_cache
        self.waiting = deque(requests)
        self.filling: deque[Place] = deque()
        self.ready: deque[Place] = deque()
        self.running: list[Place] = []
        self.unread: deque[tuple[list[Place], Harvest]] = deque()
        self.transcripts: dict[tuple[int, int], Transcript] = {}
        self.stores: tuple[Stores, ...] = ()
        self.plan, self.held = self._resume(plan, requests[0]) if prompt_cache else (plan, 0)
        self.places = Places(self.plan, job.models[0].spec.longrope_boundary)
        self.stores = self.stores or tuple(
            empty_cache(
                one.final_norm, one.spec, plan.rows, plan.max_len, plan.pool, job.dtype, plan.rings, True
            ).layers
            for one in job.models
        )
        self.lanes = self._beside_params(self._no_lanes(plan.lanes))
        # A job that refills its lanes has a second, smaller shape of each program for its odds and ends. It uses
        # both from the start, so that what it compiles does not depend on how it happens to end.
        self.refills = len(requests) > plan.lanes
        self.small_pass = max(self.plan.pieces // 4, 1) if self.refills else self.plan.pieces
        self.next_pass = self.small_pass
        stop_ids, pace = sorted(job.reading.stop_ids), job.pace
        self.stop_ids = np.array(stop_ids + [BROKEN] * (round_up(len(stop_ids) + 1, 16) - len(stop_ids)), np.int32)
        is_argmax = None if pace.branches else bool(job.rules.is_argmax)
        self.mode = Mode(pace.long_run, pace.stride, job.guesses, is_argmax, job.reading.logprobs)

    def _resume(self, plan: Plan, request: Request) -> tuple[Plan, int]:
        """Takes over the kept cache. Gives the plan for it, and how much of the request it holds."""
        assert self.prompt_cache is not None
        kept, self.prompt_cache.kept = self.prompt_cache.kept, None
        if kept is None or not kept.suits(self.job, plan):
            return plan, 0
        alike = kept.request.frequencies == request.frequencies <= 0
        self.stores, held = kept.stores, common_prefix(kept.request.context, request.context) if alike else 0
        plan = dataclasses.replace(plan, max_len=kept.plan.max_len)
        return pass_for_one(plan, len(request.context) - held, self.job.pace), held

    def _no_lanes(self, width: int) -> Any:
        arrays: Any = np.zeros((width, self.plan.max_len), np.int32), np.zeros(width, np.int32), np.zeros(width, bool)
        return Lanes(*arrays)

    def _beside_params(self, lanes: Lanes) -> Lanes:
        """Placed as a program's results are, or the second call would compile again."""
        beside = self.job.models[0].final_norm
        return jax.device_put(lanes, beside.sharding if beside.committed else None)

    def _pieces(self, place: Place) -> range:
        """Where the pieces start that one pass could take of this sequence."""
        starts = range(place.filled, len(place.request.context), self.plan.piece)
        return starts[:1] if self.plan.rings else starts

    def _admit(self) -> None:
        pieces = sum(len(self._pieces(place)) for place in self.filling)
        while self.waiting and pieces < self.plan.pieces and (place := self.places.take(self.waiting[0])):
            request = self.waiting.popleft()
            self.transcripts.setdefault((request.index, request.sample), Transcript(request, self.job.reading))
            place.filled, self.held = place.filled + self.held, 0
            self.filling.append(place)
            pieces += len(self._pieces(place))

    def _prefill(self) -> None:
        """One pass over the next pieces. A layer writes before it attends, so a piece sees those before it."""
        plan = self.plan
        pieces = [(place, start) for place in self.filling for start in self._pieces(place)][: self.next_pass]
        if not pieces:
            return
        width, self.next_pass = self.small_pass if len(pieces) <= self.small_pass else plan.pieces, plan.pieces
        tokens = np.zeros((width, plan.piece), np.int32)
        starts, counts, rope_lengths = np.zeros((3, width), np.int32)
        for index, (place, start) in enumerate(pieces):
            part = place.request.context[start : start + plan.piece]
            tokens[index, : len(part)], place.filled = part, start + len(part)
            starts[index], counts[index], rope_lengths[index] = start, len(part), len(place.request.ids)
        arrays: Any = starts, counts, *self.places.addresses([place for place, _ in pieces], width)
        self.stores = tuple(
            programs.prefill(params, stores, tokens, Span(*arrays), rope_lengths)
            for params, stores in zip(self.job.models, self.stores, strict=True)
        )

    def _promote(self) -> None:
        """Readies prefilled sequences in order, so that each comes after the one whose pages it shares or copies."""
        copies = []
        while self.filling and self.filling[0].filled == len(self.filling[0].request.context):
            self.ready.append(place := self.filling.popleft())
            if place.copy_of is not None:
                copies.append(self.places.take_copy(place))
        for first in range(0, len(copies), size := min(self.plan.lanes, 16)):
            pairs = np.array((copies[first : first + size] + [(0, -1)] * size)[:size], np.int32)
            self.stores = copy_pages(self.stores, pairs[:, 0], pairs[:, 1])

    def _refill(self) -> None:
        self.running = [
            place for place in self.running if not place.closed and len(place.request.ids) + place.assured < place.limit
        ]
        while len(self.running) + len(self.ready) < self.plan.lanes:
            self._admit()
            if not self.filling:
                break
            self._prefill()
            self._promote()
        while self.ready and len(self.running) < self.plan.lanes:
            self.running.append(self.ready.popleft())

    def _decode(self) -> None:
        job, pace, running = self.job, self.job.pace, self.running
        backlog = bool(self.waiting or self.filling or self.ready)
        width = self.plan.lanes if len(running) > pace.cheap_lanes else min(self.plan.lanes, pace.cheap_lanes)
        undecided = backlog or job.reading.stop or width > pace.cheap_lanes
        steps = pace.stride if job.reading.streaming else pace.short_run if undecided else pace.long_run
        fresh, sources, streams = self._no_lanes(width), np.full(width, -1, np.int32), np.zeros((width, 2), np.uint32)
        limits, prompt_lengths = np.zeros((2, width), np.int32)
        for lane, place in enumerate(running):
            request = place.request
            if place.lane < 0:
                fresh.tokens[lane, : len(request.ids)] = request.ids
                fresh.lengths[lane], fresh.live[lane] = len(request.ids), True
            sources[lane], limits[lane] = place.lane, place.limit
            prompt_lengths[lane], streams[lane] = request.prompt_length, request.stream
            place.lane, place.assured = lane, place.assured + steps
        arrays: Any = sources, fresh, limits, prompt_lengths, streams, *self.places.addresses(running, width)
        self.stores, self.lanes, harvest = programs.decode(
            job.models, self.stores, self.lanes, Orders(*arrays), job.rules, self.stop_ids, np.int32(steps), self.mode
        )
        self.unread.append((running, jax.copy_to_host_async(harvest)))

    def _read(self) -> Iterator[int | Generation]:
        running, harvest = self.unread.popleft()
        counts = np.asarray(harvest.counts).tolist()
        tokens, logprobs = jax.tree.map(lambda values: np.asarray(values)[:, : max(counts)].tolist(), harvest[1:])
        yield sum(counts)
        for lane, place in enumerate(running):
            if place.closed:
                continue
            request, new = place.request, tokens[lane][: counts[lane]]
            if BROKEN in new[-1:]:
                raise CombsError(
                    f"prompt {request.index}: the logits are NaN, or allow no token. Check the weights for NaN or "
                    "infinite values, and logits_fn if there is one"
                )
            transcript = self.transcripts[request.index, request.sample]
            piece = transcript.extend(new, logprobs[lane][: len(new)] if logprobs else [])
            finished = piece is not None and piece.finish_reason is not None
            if finished or request.prompt_length + len(transcript.tokens) == place.limit:
                self._close(place, transcript.tokens, finished)
            if piece is not None:
                yield piece

    def _close(self, place: Place, tokens: list[int], finished: bool) -> None:
        self.places.give_back(place)
        request = place.request
        ids = np.concatenate([request.ids[: request.prompt_length], np.array(tokens, np.int32)])
        if not finished:  # at longrope's boundary, where all its keys change
            self.waiting.appendleft(dataclasses.replace(request, ids=ids))
            return
        del self.transcripts[request.index, request.sample]
        if self.prompt_cache is not None:  # the last token was never fed, so it has no say in the frequencies
            self.prompt_cache.kept = _Kept(self.job, self.plan, self.stores, dataclasses.replace(request, ids=ids[:-1]))

    def run(self) -> Iterator[int | Generation]:
        """Pieces of results, and between them the numbers of tokens generated."""
        if self.refills and self.plan.lanes > self.job.pace.cheap_lanes:
            self._decode()  # of no sequence
        while self.waiting or self.transcripts:
            self._refill()
            if self.running:
                self._decode()
            while len(self.unread) > (self.job.pace.queued if self.running else 0):
                yield from self._read()
