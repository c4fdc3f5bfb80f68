"""Laying a job's tokens out in packs of one shape, so that one program runs them all. This is host work alone.

Packs cut the trie into equal pieces. Between two packs the stores keep only the path from the root to the next node,
at their front. So every prefix is computed once, and a sequence may be of any length. On a mesh, each replica
along `data` has a trie, and a row of the packs, to itself.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from combs_jax.cache.store import Span, Tree, round_up
from combs_jax.evaluation.trie import Trie, build_trie, sort_by_prefix
from combs_jax.kernels.dispatch import has_kernels, on_cpu
from combs_jax.model.api import bucket
from combs_jax.params import Params
from combs_jax.sharding.meshes import mesh_of, parts

MOVED_AT_ONCE = 256  # slots
PLAIN_ALLOWANCE = 1.05  # plain rows have the fastest attention, which is worth this many times the tokens


class Move(NamedTuple):
    """Stored keys and values that go from the slots `sources` to those of `span`."""

    sources: Int[np.ndarray, "rows slots"]
    span: Span


class Pack(NamedTuple):
    """One run of the decoder, after its moves."""

    moves: list[Move]
    tokens: Int[np.ndarray, "rows length"]
    span: Span
    rope_lengths: Int[np.ndarray, "rows #length"]


@dataclasses.dataclass(frozen=True)
class Plan:
    """A job's packs. A place is a token's number in all of them, flattened and laid end to end."""

    packs: Callable[[], Iterator[Pack]]
    rows: int
    length: int
    slots: int  # in each row of the stores; 0 for plain rows, which need none
    tokens: int  # computed, not counting padding
    places: Int[np.ndarray, " wanted"]  # of the wanted tokens, sequence by sequence

    @property
    def size(self) -> int:
        return self.rows * self.length


def pack_lengths(sharded: bool) -> tuple[int, ...]:
    """Few, since each is a program. Only the kernel skips other branches' keys, so without it packs are short."""
    if on_cpu():
        return 64, 512
    return (256, 1024, 4096) if has_kernels() and not sharded else (256, 1024)


def fitting(sizes: Sequence[int], total: float) -> int:
    """The least size that takes `total` in two turns, or else the greatest."""
    return next((size for size in sizes if total <= 2 * size), sizes[-1])


def filled(values: np.ndarray, length: int) -> np.ndarray:
    """`values` as int32, with zeros up to `length`."""
    result = np.zeros(length, np.int32)
    result[: len(values)] = values
    return result


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _span(start: int, count: int, tree: Tree | None = None) -> Span:
    return Span(np.array([start], np.int32), np.array([count], np.int32), tree=tree)  # type: ignore[arg-type]


def _moves(kept: np.ndarray) -> list[Move]:
    """Brings the ascending slots `kept` to the front. No move overwrites a slot that a later one reads."""
    in_place = int((kept == np.arange(len(kept))).sum())
    parts = {first: kept[first : first + MOVED_AT_ONCE] for first in range(in_place, len(kept), MOVED_AT_ONCE)}
    return [Move(filled(part, MOVED_AT_ONCE)[None], _span(first, len(part))) for first, part in parts.items()]


def _tree_packs(trie: Trie, length: int, slots: int) -> Iterator[Pack]:
    held = np.zeros(0, int)  # the node in each slot
    for first in range(0, len(trie.tokens), length):
        new = np.arange(first, min(first + length, len(trie.tokens)))
        path = np.flatnonzero(trie.until[held] > first)
        held = np.concatenate([held[path], new])
        until = np.minimum(trie.until[held] - first + len(path), len(held))
        tree = Tree(filled(trie.depths[held], slots)[None], filled(until, slots)[None])  # type: ignore[arg-type]
        tokens, lengths = (filled(values[new], length)[None] for values in (trie.tokens, trie.lengths))
        yield Pack(_moves(path), tokens, _span(len(path), len(new), tree), lengths)


def _side_by_side(tries: Sequence[Trie], rows: int, length: int, slots: int) -> Iterator[Pack]:
    """Packs with a row for each trie. Rows without one, and those whose trie has ended, are idle."""
    nothing = np.zeros(0)
    tokens, tree = filled(nothing, length)[None], Tree(*[filled(nothing, slots)[None]] * 2)  # type: ignore[arg-type]
    idle, no_move = Pack([], tokens, _span(0, 0, tree), tokens), Move(filled(nothing, MOVED_AT_ONCE)[None], _span(0, 0))

    def stacked(trees: Sequence[Any]) -> Any:
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *trees)

    each = [_tree_packs(trie, length, slots) for trie in tries] + [iter(())] * (rows - len(tries))
    for packs in itertools.zip_longest(*each, fillvalue=idle):
        moves = itertools.zip_longest(*(pack.moves for pack in packs), fillvalue=no_move)
        yield Pack([*map(stacked, moves)], *stacked([pack[1:] for pack in packs]))


def _forest(
    sequences: Sequence[np.ndarray], shared: Sequence[int], wanted: Sequence[int], rows: int, length: int
) -> tuple[list[Trie], list[np.ndarray]]:
    """Up to `rows` tries of about equal size, and the places of each sorted sequence's wanted tokens."""
    added = np.array([len(ids) for ids in sequences]) - shared
    owners = np.minimum((added.cumsum() - added) * rows // added.sum(), rows - 1)
    bounds = [*np.unique(owners, return_index=True)[1].tolist(), len(sequences)]
    tries, places = [], list[np.ndarray]()
    for row, (first, last) in enumerate(itertools.pairwise(bounds)):
        trie, tails = build_trie(sequences[first:last], [0, *shared[first + 1 : last]], wanted[first:last])
        tries.append(trie)
        places += tails if rows == 1 else [nodes + (nodes // length * (rows - 1) + row) * length for nodes in tails]
    return tries, places


def _plain_packs(sequences: Sequence[np.ndarray], rows: int, length: int) -> Iterator[Pack]:
    for first in range(0, len(sequences), rows):
        batch, tokens = sequences[first : first + rows], np.zeros((rows, length), np.int32)
        for row, ids in zip(tokens, batch, strict=False):
            row[: len(ids)] = ids
        counts = filled(np.array([len(ids) for ids in batch]), rows)
        yield Pack([], tokens, Span(np.zeros_like(counts), counts), counts[:, None])  # type: ignore[arg-type]


def _plain_shape(count: int, longest: int, budget: float, usual: int, replicas: int) -> tuple[int, int] | None:
    """The shape of packs with a sequence in each row, if the sequences are long and fit in `budget` tokens."""
    length = bucket(longest)
    rows = replicas * min(max(1, 2 * usual // length), _power_of_two(-(-count // replicas)))
    return (rows, length) if usual // 8 <= length <= 4 * usual and round_up(count, rows) * length <= budget else None


def plan_packs(models: Sequence[Params], sequences: Sequence[np.ndarray], wanted: Sequence[int]) -> Plan:
    """Packs in which these models compute the states of each sequence's last `wanted` tokens.

    The sequences are int32, and not empty. Their order has no effect on the packs.
    """
    order, shared = sort_by_prefix(sequences, {rope for params in models for rope in params.spec.stretching_ropes})
    sequences, wanted = [sequences[i] for i in order], [wanted[i] for i in order]
    total, longest = sum(map(len, sequences)), max(map(len, sequences))
    nodes = total - sum(shared)
    replicas, lengths = parts(mesh := mesh_of(models), "rows"), pack_lengths(mesh is not None)
    length = fitting(lengths, nodes / replicas)
    budget = PLAIN_ALLOWANCE * round_up(nodes, length * replicas)
    shape = _plain_shape(len(order), longest, budget, lengths[-1], replicas)
    if shape and total <= PLAIN_ALLOWANCE * nodes:
        (rows, length), slots, tokens = shape, 0, total
        ends = [index * length + len(ids) for index, ids in enumerate(sequences)]
        tails = [np.arange(end - count, end) for end, count in zip(ends, wanted, strict=True)]
        packs = functools.partial(_plain_packs, sequences, rows, length)
    else:
        room = bucket(longest) if longest > 4096 else max(_power_of_two(longest), min(2 * length, 4096))
        tries, tails = _forest(sequences, shared, wanted, replicas, length)
        rows, slots, tokens = replicas, round_up(room + length), sum(len(trie.tokens) for trie in tries)
        packs = functools.partial(_side_by_side, tries, rows, length, slots)
    return Plan(packs, rows, length, slots, tokens, np.concatenate([tails[rank] for rank in np.argsort(order)]))
