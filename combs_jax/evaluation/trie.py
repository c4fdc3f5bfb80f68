"""Finding shared prefixes: token sequences as one trie, in depth-first order."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from combs_jax.cache.prefixes import common_prefix, frequency_class
from combs_jax.spec import Rope


class Trie(NamedTuple):
    """A node for each distinct prefix. A node's subtree is the nodes from it up to its `until`."""

    tokens: Int[np.ndarray, " nodes"]
    depths: Int[np.ndarray, " nodes"]
    until: Int[np.ndarray, " nodes"]
    lengths: Int[np.ndarray, " nodes"]  # of one sequence through the node; the others have the same RoPE frequencies


def sort_by_prefix(sequences: Sequence[np.ndarray], ropes: Collection[Rope]) -> tuple[list[int], list[int]]:
    """A depth-first order of the sequences, and how many tokens each shares with the one before it in that order.

    `ropes` are those that follow a row's length: a prefix is shared only where they rotate it alike.
    """
    keys = [(frequency_class(ropes, len(ids)), ids.tobytes()) for ids in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    shared = [
        common_prefix(sequences[a], sequences[b]) if keys[a][0] == keys[b][0] else 0
        for a, b in itertools.pairwise(order)
    ]
    return order, [0, *shared]


def build_trie(
    sequences: Sequence[np.ndarray], shared: Sequence[int], wanted: Sequence[int]
) -> tuple[Trie, list[np.ndarray]]:
    """The trie of sorted sequences, and the nodes of each one's last `wanted` tokens."""
    lengths = np.array([len(ids) for ids in sequences], np.int32)
    added = lengths - np.array(shared, np.int32)
    nodes = np.arange(added.sum())
    until, path = np.full(len(nodes), len(nodes)), np.empty(lengths.max(), nodes.dtype)
    tails, count, depth = [], 0, 0
    for length, common, tail in zip(lengths.tolist(), shared, wanted, strict=True):
        until[path[common:depth]] = count  # the branch that this sequence leaves is complete
        path[common:length] = nodes[count : count + length - common]
        tails.append(path[length - tail : length].copy())
        count, depth = count + length - common, length
    tokens = np.concatenate([ids[common:] for ids, common in zip(sequences, shared, strict=True)])
    depths = (nodes - np.repeat(added.cumsum() - lengths, added)).astype(np.int32)
    return Trie(tokens, depths, until, np.repeat(lengths, added)), tails
