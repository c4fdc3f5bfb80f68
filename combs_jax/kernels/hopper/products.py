"""A few rows times dense or packed weights, with the norm before and the bias, gate or residual after, in one kernel.

Weights go from memory straight to registers. The order of a sum is free, so each thread takes whole runs of a weight
row as they lie, and the activations are arranged in shared memory to match. A block works through the width in
rounds, loading the next while it multiplies this one. Its warps, and the blocks of its cluster, split the width.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from combs_jax.kernels.hopper import threads
from combs_jax.kernels.hopper.tensor_cores import ByWarpgroups, ByWarps
from combs_jax.kernels.hopper.threads import LOG2_E, Launch, Threads
from combs_jax.kernels.hopper.tilings import DENSE_ROWS, PACKED_ROWS, ROWS_AT_ONCE, Tiling, choose_tiling
from combs_jax.kernels.hopper.unpacking import PIECE, read_runs, run_width, unpack_run
from combs_jax.kernels.matmul import Fused, Operands
from combs_jax.quant import Packed

# Both gates are x * sigmoid(x * (a + b * x * x)).
GATES = {"silu": (1.0, 0.0), "gelu_tanh": (1.5957691216057308, 0.07135481627260025)}


def _total(values: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, values)


def _floats(t: Threads, word: Any) -> tuple[Any, Any]:
    return t.as_float(word << 16), t.as_float(word & -0x10000)


def _added(values: list[Any], others: Iterable[Any]) -> list[Any]:
    return [*map(operator.add, values, others)]


def _gated(t: Threads, gate: str, x: Any, up: Any) -> Any:
    a, b = GATES[gate]
    return x * t.reciprocal(t.exp2(x * (x * x * b + a) * -LOG2_E) + 1.0) * up


@dataclasses.dataclass(frozen=True)
class _Job:
    """The blocks that compute one result."""

    members: tuple[int, ...]  # which weights
    rows: int
    out: int
    width: int
    run: int
    tiling: Tiling

    @property
    def clusters(self) -> int:
        return pl.cdiv(self.out, self.tiling.block_rows)

    @property
    def pieces(self) -> int:
        """In a round, for each row of activations."""
        return self.tiling.column_warps * self.steps * 4 * self.run // PIECE

    @property
    def steps(self) -> int:
        """Runs that a thread takes from a weight row in a round."""
        return self.tiling.columns // (4 * self.run)

    @property
    def cores(self) -> ByWarps | ByWarpgroups:
        return (ByWarpgroups if self.tiling.warpgroups else ByWarps)(self.rows, self.pieces)

    @property
    def together(self) -> int:
        """Neighbouring results that a thread finishes at once."""
        enough = self.rows * self.tiling.block_rows >= 2 * self.tiling.threads * self.tiling.splits
        return 4 if enough and self.out % 4 == 0 else 1

    @property
    def sums(self) -> int:
        """Words of partial sums for one weight from one column of warps."""
        return self.rows * (self.tiling.block_rows + 4)

    @property
    def shared_bytes(self) -> int:
        return max(2 * 16 * self.cores.size, 4 * (self.tiling.column_warps * len(self.members) * self.sums + 32))


class _Block:
    """One block's work, as its threads see it."""

    def __init__(self, t: Threads, job: _Job, fused: Fused, operands: Operands, cluster: Any):
        self.t, self.job, self.fused, self.operands, self.tiling = t, job, fused, operands, job.tiling
        self.warp, self.line, self.quad = t.thread // 32, t.thread % 32 // 4, t.thread % 4
        self.column_warp = self.warp // self.tiling.row_warps
        self.first_row = cluster * self.tiling.block_rows
        self.warp_row = self.warp % self.tiling.row_warps * self.tiling.tiles * 16
        self.tiles = [(member, tile) for member in job.members for tile in range(self.tiling.tiles)]
        self.rounds = pl.cdiv(job.width, job.pieces * PIECE * self.tiling.splits)
        self.exact = job.width % (job.pieces * PIECE * self.tiling.splits) == 0

    def first_piece(self, turn: Any) -> Any:
        return (turn * self.tiling.splits + self.t.rank) * self.job.pieces

    def read_weights(self, turn: Any) -> list[Any]:
        """Past the matrix's edges this reads the edge again: such columns meet zeros, and such rows are not stored."""
        t, job, count = self.t, self.job, self.job.width // self.job.run
        first = self.first_piece(turn) // (job.run // PIECE) + self.column_warp * (job.steps * 4) + self.quad
        runs = [first + 4 * step if self.exact else t.minimum(first + 4 * step, count - 1) for step in range(job.steps)]

        def row(member: int, offset: int) -> list[Any]:
            start = t.minimum(self.first_row + self.warp_row + self.line + offset, job.out - 1) * count
            return read_runs(t, self.operands.weights[member], [start + run for run in runs])

        return [[row(member, tile * 16 + half) for half in (0, 8)] for member, tile in self.tiles]

    def _own_pieces(self, turn: Any) -> Iterable[tuple[Any, Any, Any, Any, Any]]:
        """For each piece that this thread stages: its row, place, and column, and whether those two exist."""
        t, job, per_run = self.t, self.job, self.job.run // PIECE
        count, width = job.rows * job.pieces, job.width // PIECE
        for first in range(0, count, self.tiling.threads):
            item = t.minimum(t.thread + first, count - 1)
            row, place = item // job.pieces, item % job.pieces
            column = (
                self.first_piece(turn)
                + place // (4 * per_run) * (4 * per_run)
                + place % 4 * per_run
                + place // 4 % per_run
            )
            real = first + self.tiling.threads <= count or t.thread + first < count
            yield row, place, column if self.exact else t.minimum(column, width - 1), real, self.exact or column < width

    def read_x(self, turn: Any) -> list[Any]:
        t, x, gain = self.t, self.operands.x, self.operands.gain
        if gain is None:
            return [
                t.load(x, row * (self.job.width // PIECE) + column, 16) for row, _, column, *_ in self._own_pieces(turn)
            ]
        columns = [column for _, _, column, *_ in self._own_pieces(turn)]
        return [(t.load(x, at * 2, 16) + t.load(x, at * 2, 16, 1), t.load(gain, at, 16)) for at in columns]

    def stage(self, turn: Any, pieces: list[Any], squares: Any) -> Any:
        """Puts activations in shared memory. A norm applies its gain here, and its divisor to the finished sums."""
        t = self.t
        for words, (row, place, _, real, inside) in zip(pieces, self._own_pieces(turn), strict=True):
            if self.operands.gain is not None:
                values = [t.as_float(word) for word in words[0]]
                squares = squares + t.select(
                    real, t.select(inside, _total(value * value for value in values), 0.0), 0.0
                )
                gains = [gain + self.fused.norm_offset for word in words[1] for gain in _floats(t, word)]
                words = [t.pair(values[i] * gains[i], values[i + 1] * gains[i + 1]) for i in range(0, PIECE, 2)]
            self.job.cores.put(t, turn % 2, row, place, [t.select(inside, word, 0) for word in words], real)
        self.job.cores.publish(t)
        return squares

    def multiply(self, turn: Any, weights: list[Any], sums: list[list[Any]]) -> list[list[Any]]:
        t, job, per_run = self.t, self.job, self.job.run // PIECE
        for step in range(job.steps):
            tiles = [
                [unpack_run(t, self.operands.weights[member], half, step) for half in halves]
                for (member, _), halves in zip(self.tiles, weights, strict=True)
            ]
            sums = job.cores.multiply(t, turn % 2, (self.column_warp * job.steps + step) * per_run, tiles, sums)
        return sums

    def accumulate(self) -> tuple[list[list[Any]], Any]:
        t = self.t

        def one_round(turn: Any, state: Any) -> Any:
            weights, pieces, sums, squares = state
            next_weights = self.read_weights(turn + 1)
            squares = self.stage(turn, pieces, squares)
            return next_weights, self.read_x(turn + 1), self.multiply(turn, weights, sums), squares

        pieces, zeros = self.read_x(0), [[[0.0] * 4 for _ in range(0, self.job.rows, 8)] for _ in self.tiles]
        weights, pieces, sums, squares = t.loop(self.rounds - 1, one_round, (self.read_weights(0), pieces, zeros, 0.0))
        squares = self.stage(self.rounds - 1, pieces, squares)
        return self.multiply(self.rounds - 1, weights, sums), squares

    def share(self, sums: list[list[Any]], squares: Any) -> None:
        """Leaves the partial sums in shared memory, after 32 words for the warps' sums of squares."""
        t, job = self.t, self.job
        t.sync()
        if self.operands.gain is not None:
            for lanes in (1, 2, 4, 8, 16):
                squares = squares + t.swap(squares, lanes)
            t.store_shared(self.warp, 4, [t.as_word(squares)], t.thread % 32 < 1)
        start = 32 + self.column_warp * (len(job.members) * job.sums) + self.warp_row + self.line
        for (member, tile), groups in zip(self.tiles, sums, strict=True):
            for group, values in enumerate(groups):
                for index, value in enumerate(values):
                    if (first := group * 8 + index % 2) < job.rows:
                        row, place = (
                            self.quad * 2 + first,
                            job.members.index(member) * job.sums + tile * 16 + index // 2 * 8,
                        )
                        t.store_shared(
                            start + row * (self.tiling.block_rows + 4) + place,
                            4,
                            [t.as_word(value)],
                            first + 6 < job.rows or row < job.rows,
                        )
        t.sync(cluster=True)

    def finish(self, result: Any) -> None:
        t, job, tiling, operands, together = self.t, self.job, self.tiling, self.operands, self.job.together
        ranks, across, out = range(tiling.splits), tiling.block_rows // together, job.out // together

        def gathered(index: Any, offsets: Iterable[int], count: int) -> list[Any]:
            parts = [t.load_shared(index, 4 * count, offset // count, rank) for offset in offsets for rank in ranks]
            return [_total(map(t.as_float, words)) for words in zip(*parts, strict=True)]

        def one_turn(turn: Any, _: Any) -> Any:
            item = (turn * tiling.splits + t.rank) * tiling.threads + t.thread
            row, place = t.minimum(item // across, job.rows - 1), item % across
            column = t.minimum(self.first_row // together + place, out - 1)
            onto = None if operands.onto is None else t.load(operands.onto, row * out + column, 4 * together)
            if operands.gain is not None:
                scale = t.rsqrt(gathered(0, range(tiling.threads // 32), 1)[0] * (1 / job.width) + self.fused.norm_eps)
            by_weight = []
            for position, member in enumerate(job.members):
                offsets = [32 + (warp * len(job.members) + position) * job.sums for warp in range(tiling.column_warps)]
                values = gathered(row * (across + 4 // together) + place, offsets, together)
                values = values if operands.gain is None else [value * scale for value in values]
                if (bias := operands.biases[member]) is not None:
                    pairs = t.load(bias, column, 2 * together)
                    values = _added(values, [x for pair in pairs for x in _floats(t, pair)])
                by_weight.append(values)
            if self.fused.gate is None:
                size, words = 4, map(t.as_word, values if onto is None else _added(values, map(t.as_float, onto)))
            else:
                values = [*map(functools.partial(_gated, t, self.fused.gate), *by_weight), 0.0]  # 0 pairs a lone one
                size, words = 2, map(t.pair, values[:together:2], values[1::2])
            real = (item < job.rows * across) & (self.first_row // together + place < out)
            t.store(result, row * out + column, size * together, [*words], real)
            return ()

        t.loop(pl.cdiv(job.rows * across, tiling.threads * tiling.splits), one_turn)
        if tiling.splits > 1:  # a block's shared memory must outlive its readers
            t.sync(cluster=True)


def is_bfloat16(operands: Operands) -> bool:
    """Whether each weight is bfloat16 or packed, with no adapter."""
    weights = [*operands.weights, *jax.tree.leaves((operands.biases, operands.gain))]
    return all(isinstance(weight, Packed) or getattr(weight, "dtype", None) == jnp.bfloat16 for weight in weights)


def is_plain_gate(operands: Operands, fused: Fused) -> bool:
    return fused.gate in GATES and all(bias is None for bias in operands.biases)


def applies(operands: Operands, fused: Fused) -> bool:
    (rows, width), dense = operands.x.shape, sum(not isinstance(weight, Packed) for weight in operands.weights)
    gated = fused.gate is None or (fused.gate in GATES and dense != 1)
    return is_bfloat16(operands) and gated and width % PIECE == 0 and 0 < rows <= (DENSE_ROWS if dense else PACKED_ROWS)


@functools.partial(jax.jit, static_argnums=(1, 2))  # each distinct kernel is traced and lowered once
def products(operands: Operands, fused: Fused, tiling: Tiling | None = None) -> list[Array]:
    """The float32 product with each weight; or, with a gate, `[gate(x @ w0.T) * (x @ w1.T)]` in bfloat16."""
    (rows, width), weights = operands.x.shape, operands.weights
    if rows > ROWS_AT_ONCE:  # XLA passes a slice without copying it, and a cut elsewhere could leave it unaligned
        x, onto, cuts = operands.x, operands.onto, (slice(ROWS_AT_ONCE), slice(ROWS_AT_ONCE, None))
        parts = [products(operands._replace(x=x[cut], onto=None if onto is None else onto[cut]), fused) for cut in cuts]
        return [jnp.concatenate(pair) for pair in zip(*parts, strict=True)]
    tiling = tiling or choose_tiling(rows, weights, fused.gate is not None)
    groups = [(0, 1)] if fused.gate else [(member,) for member in range(len(weights))]
    jobs = [
        _Job(group, rows, weights[group[0]].shape[0], width, run_width(weights[group[0]]), tiling) for group in groups
    ]

    def body(t: Threads, arrays: Operands, results: list[Any], _: None) -> None:
        def run(job: _Job, result: Any, cluster: Any) -> None:
            block = _Block(t, job, fused, arrays, cluster)
            block.share(*block.accumulate())
            block.finish(result)

        cluster = t.cluster
        for job, result in zip(jobs, results, strict=True):
            t.when(
                len(jobs) == 1 or (cluster >= 0) & (cluster < job.clusters),
                functools.partial(run, job, result, cluster),
            )
            cluster = cluster - job.clusters

    shape = Launch(
        sum(job.clusters for job in jobs), tiling.splits, tiling.threads // 32, max(job.shared_bytes for job in jobs)
    )
    out_type = [jax.ShapeDtypeStruct((rows, job.out), jnp.bfloat16 if fused.gate else jnp.float32) for job in jobs]
    return threads.launch("gated_product" if fused.gate else "products", body, shape, operands, out_type)[0]
