"""Two ways to multiply weights in registers by activations in shared memory. Each lays the activations out itself.

A round's activations are `rows` by `pieces` of 16 bytes, in one of two buffers. Four neighbouring pieces make a
quartet, and lane `i` holds the weights for piece `i % 4` of each quartet.
"""

import dataclasses
from typing import Any

from combs_jax.cache.store import round_up
from combs_jax.kernels.hopper.threads import Threads


def _fragment(tile: list[Any], pair: int) -> list[Any]:
    upper, lower = tile
    return [upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]]


@dataclasses.dataclass(frozen=True)
class ByWarps:
    """Each warp loads the activations into its registers, which is quickest for few rows."""

    rows: int
    pieces: int

    @property
    def size(self) -> int:
        """Of a buffer, in pieces. Rows are padded, so that two of them do not share banks."""
        return self.rows * (self.pieces + 4)

    def put(self, t: Threads, buffer: Any, row: Any, place: Any, words: list[Any], where: Any) -> None:
        t.store_shared(buffer * self.size + row * (self.pieces + 4) + place, 16, words, where)

    def publish(self, t: Threads) -> None:
        t.sync()

    def multiply(self, t: Threads, buffer: Any, quartet: Any, tiles: list[Any], sums: list[Any]) -> list[Any]:
        """Adds each tile's product with the quartets from `quartet` on. A tile is the pairs of two weight rows."""
        line, start = t.thread % 32 // 4, buffer * self.size + quartet * 4 + t.thread % 4
        starts = [start + t.minimum(line + row, self.rows - 1) * (self.pieces + 4) for row in range(0, self.rows, 8)]
        sums = [list(groups) for groups in sums]
        for piece in range(len(tiles[0][0]) // 4):
            for group, at in enumerate(starts):
                x = t.load_shared(at, 16, piece * 4)
                for part in (0, 2):
                    for groups, tile in zip(sums, tiles, strict=True):
                        groups[group] = t.mma(_fragment(tile, piece * 4 + part), x[part : part + 2], groups[group])
        return sums


@dataclasses.dataclass(frozen=True)
class ByWarpgroups:
    """Four warps multiply together, and their tensor cores read shared memory themselves.

    They want the same word of a quartet's pieces side by side, and then that of the next row.
    """

    rows: int
    pieces: int

    @property
    def _quartet_size(self) -> int:
        """An odd number, so that neighbouring quartets do not share banks."""
        return 4 * round_up(self.rows, 8) + 1

    @property
    def size(self) -> int:
        return self.pieces // 4 * self._quartet_size

    def put(self, t: Threads, buffer: Any, row: Any, place: Any, words: list[Any], where: Any) -> None:
        start = (buffer * self.size + place // 4 * self._quartet_size + row) * 4 + place % 4
        for index, word in enumerate(words):
            t.store_shared(start + index * round_up(self.rows, 8) * 4, 4, [word], where)

    def publish(self, t: Threads) -> None:
        t.fence_for_tensor_cores()
        t.sync()

    def multiply(self, t: Threads, buffer: Any, quartet: Any, tiles: list[Any], sums: list[Any]) -> list[Any]:
        start, pairs = buffer * self.size + quartet * self._quartet_size, range(0, len(tiles[0][0]), 2)
        offsets = [pair // 4 * self._quartet_size + pair % 4 * round_up(self.rows, 8) for pair in pairs]
        return [
            t.wgmma([_fragment(tile, pair) for pair in pairs], start, offsets, groups)
            for tile, groups in zip(tiles, sums, strict=True)
        ]
