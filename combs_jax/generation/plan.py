"""The shapes of a call: its batch, cache and prefill passes. They are rounded, so that similar calls share programs."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from combs_jax.cache.state import ring_size, slot_bytes
from combs_jax.cache.store import PAGE, round_up
from combs_jax.errors import CombsError
from combs_jax.generation.requests import Request, reusable
from combs_jax.kernels.dispatch import on_cpu
from combs_jax.memory import free_bytes, sharers
from combs_jax.params import Params
from combs_jax.sharding.hosts import from_each_process
from combs_jax.sharding.meshes import mesh_of, parts
from combs_jax.weights import format_bytes

SHORTEST_CACHE = 1024  # attention costs what is filled, so short calls may as well share one size
PIECES = (256, 64, 16)  # lengths into which a batch of prompts is cut


class Pace(NamedTuple):
    """What suits a kind of device."""

    lanes: int  # sequences decoded together, at most
    cheap_lanes: int  # fewer than these are hardly faster
    pass_tokens: int  # prefilled together
    stride: int  # steps between two looks at whether to go on, and between two pieces of a stream
    short_run: int  # steps a call while the host has something to decide: a refill, or a stop string
    long_run: int
    queued: int  # calls ahead of the one that the host reads
    branches: bool  # whether a branch inside a program is free
    memory_share: float


CPU = Pace(32, 8, 2048, stride=1, short_run=4, long_run=16, queued=0, branches=True, memory_share=0.5)
ACCELERATOR = Pace(256, 64, 4096, stride=4, short_run=8, long_run=128, queued=1, branches=False, memory_share=0.9)


def current_pace() -> Pace:
    return CPU if on_cpu() else ACCELERATOR


@dataclasses.dataclass(frozen=True)
class Plan:
    lanes: int  # sequences decoded together
    rows: int  # sequences in the cache: those, and some that are prefilled ahead so that passes are full
    max_len: int
    pool: int  # pages; 0 when contiguous
    rings: bool
    piece: int  # tokens in a row of a prefill pass
    pieces: int  # rows of a full pass

    @property
    def shares(self) -> bool:
        """Whether sequences can share a prefix. A ring belongs to one sequence."""
        return self.pool > 0 and not self.rings


def _doubled(count: int) -> int:
    """The next power of two."""
    return 1 << max(int(count) - 1, 0).bit_length()


def _coarse(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    return round_up(int(count), max(_doubled(count) // 4, 1))


def _coarse_below(count: int) -> int:
    return count - count % max(_doubled(count + 1) // 4, 1)


def _pass_shape(lengths: np.ndarray, lanes: int, rings: bool, most: int) -> tuple[int, int]:
    """The piece length and the pieces of a pass, for contexts of these lengths."""
    lengths = lengths[lengths > 0] if lengths.any() else np.ones(1, int)
    if len(lengths) == 1 or lanes == 1:
        length = int(lengths.mean())
        even = -(-length // -(-length // most))
        return max(32, _doubled(even) if even <= 128 else _coarse(even)), 1
    if rings:  # a pass takes one piece of each sequence
        piece = min(max(_doubled(int(lengths.mean())) // 2, 16), most)
        return piece, min(most // piece, _doubled(min(lanes, len(lengths))))
    padded = {piece: (-(-lengths // piece)).sum() * piece for piece in PIECES}
    piece = next(piece for piece in PIECES if padded[piece] <= 1.15 * padded[PIECES[-1]])
    batch = padded[piece] // piece * min(lanes, len(lengths)) // len(lengths)
    return piece, min(max(most // piece, 1), _doubled(batch))


class _Memory:
    """What a cache costs on each device, and what there is for it."""

    def __init__(self, models: tuple[Params, ...], dtype: np.dtype, free: int, max_len: int, rings: bool) -> None:
        mesh = mesh_of(models[0].final_norm)
        layers = [(params.spec, layer.window) for params in models for layer in params.spec.layers]
        sizes = [
            (
                slot_bytes(spec, dtype) // parts(mesh, "kv_heads", spec.num_kv_heads),
                rings and ring_size(window, max_len),
            )
            for spec, window in layers
        ]
        self.free, self.max_len, self.rings = free, max_len, any(ring for _, ring in sizes)
        self.slot = sum(size for size, ring in sizes if not ring)
        self.row = sum(size * ring for size, ring in sizes if ring)

    def of(self, rows: int, slots: int) -> int:
        return rows * self.row + slots * self.slot


def _fitted(
    memory: _Memory, pages: np.ndarray, own: np.ndarray, lanes: int, ahead: int, paged: bool
) -> tuple[int, int, int]:
    """The lanes, rows and pool that fit, up to `lanes`. No lanes: not even the longest sequence does.

    Each sequence has `pages`, of which `own` are not shared. A prefill pass seldom holds more than `ahead`.
    """
    while lanes:
        spare = 0 if len(pages) <= lanes else min(ahead, lanes) if paged and not memory.rings else lanes // 4
        rows = lanes + spare
        if not paged and memory.of(rows, rows * memory.max_len) <= memory.free:
            return lanes, rows, 0
        if paged:
            wanted = np.sort(own)[-rows:].sum() + (pages - own).max()
            room = (memory.free - memory.of(rows, 0)) // (memory.slot * PAGE) if memory.slot else 2**30
            pool = min(max(_coarse(wanted), SHORTEST_CACHE // PAGE), _coarse_below(max(room, 0)))
            pool = pool if pool >= pages.max() else min(room, pages.max())
            if pool >= pages.max() and pool >= own.mean() * lanes / 2 and room >= 0:
                return lanes, rows, int(pool)
        lanes = _doubled(lanes) // 2
    return 0, 0, 0


def _free_on_each_device(params: Params) -> int:
    devices = list(params.final_norm.sharding.addressable_devices)
    return min(from_each_process(mesh_of(params.final_norm), min(map(free_bytes, devices)) // sharers(devices)))


def make_plan(
    models: tuple[Params, ...],
    requests: list[Request],
    pace: Pace,
    batch_size: int | None,
    kind: str | None,
    dtype: np.dtype,
    guesses: int,
    keep: bool,
) -> Plan:
    """Shapes for requests in running order. `keep` asks for a cache that can be rewound to any length."""
    spec, longest = models[0].spec, max(requests, key=lambda request: request.end)
    paged = kind == "paged" or (kind is None and len(requests) > 1)
    contexts, pages = np.array([(len(request.context), request.pages) for request in requests]).T
    reused = np.array([0, *(reusable(a, b) if paged else 0 for a, b in itertools.pairwise(requests))])
    max_len = max(_doubled(longest.end), SHORTEST_CACHE)
    lanes = min(_doubled(len(requests)), batch_size or max(pace.lanes // _doubled(guesses + 1), 1))

    free = int(_free_on_each_device(models[0]) * pace.memory_share)
    # Activations of a pass, and of a step with its sampling. Smaller passes and batches leave most to the cache.
    per_token, per_lane = 16 * (spec.intermediate_size + 2 * spec.hidden_size), 24 * (spec.vocab_size + max_len)
    most = min(pace.pass_tokens, max(_doubled(free // 4 // per_token + 1) // 2, PIECES[0]))
    lanes = min(lanes, max(_doubled(free // 4 // (per_lane * (guesses + 1)) + 1) // 2, 1))
    free -= max(min(most, contexts.sum()) * per_token, lanes * (guesses + 1) * per_lane)

    ahead = 2 * _doubled(most // max((contexts - reused).mean(), 1) + 1)

    # Without rings, prefixes can be shared and passes packed. So a paged cache has them only for a larger batch.
    choices = [False] if keep else [False, True] if paged else [True]
    for size in (max_len, round_up(longest.end)):
        fits = []
        for memory in (_Memory(models, dtype, free, size, rings) for rings in choices):
            own = pages if memory.rings else pages - reused // PAGE
            fits.append((_fitted(memory, pages, own, lanes, ahead, paged), memory.rings))
        (fitting, rows, pool), rings = max(fits, key=lambda fit: fit[0][0])
        if fitting:
            shape = _pass_shape(contexts if rings else contexts - reused, fitting, rings, most)
            return Plan(fitting, rows, size, pool, rings, *shape)
    needed = _Memory(models, dtype, free, size, choices[-1]).of(1, size)
    raise CombsError(
        f"prompt {longest.index} and its new tokens need a cache of {format_bytes(needed)}, and "
        f"{format_bytes(max(free, 0))} is free for it. Shorten it, lower max_new_tokens, or use cache_dtype='int8'"
    )


def pass_for_one(plan: Plan, length: int, pace: Pace) -> Plan:
    """The plan of one sequence, when only `length` of its tokens are left to prefill."""
    return dataclasses.replace(
        plan, piece=min(plan.piece, _pass_shape(np.array([length]), 1, False, pace.pass_tokens)[0])
    )
