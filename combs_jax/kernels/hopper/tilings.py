"""How the product kernels divide their work, by shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from combs_jax.cache.store import round_up
from combs_jax.kernels.hopper.threads import MULTIPROCESSORS
from combs_jax.quant import Packed

# The most rows for which a kernel is the fastest way: `products`, by the weights' kind, and `streamed_products`.
DENSE_ROWS = 16
PACKED_ROWS = 256
STREAMED_ROWS = 128
ROWS_AT_ONCE = 128  # more would not fit in registers
DEPTH = 128  # the width that a streamed step takes; shorter pieces of rows read memory more slowly
SHARED_BYTES = 220 * 1024  # of a multiprocessor, less what its blocks need beside their tiles


class Tiling(NamedTuple):
    row_warps: int  # warps side by side over the weight's rows
    column_warps: int  # warps that split the width
    tiles: int  # of 16 rows, for each warp and weight
    columns: int  # that a warp takes in a round; a multiple of 128
    splits: int  # blocks of a cluster, which split the width further
    warpgroups: bool = False  # whether four row warps multiply together

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.column_warps

    @property
    def block_rows(self) -> int:
        return 16 * self.row_warps * self.tiles


def _for_warpgroups(rows: int, out: int, gated: bool) -> Tiling:
    """Clusters of more than two large blocks do not all fit the chip at once. Past 64 rows, a round is half as wide."""
    columns = 256 if rows <= 64 else 128
    if out > 64 * MULTIPROCESSORS:
        return Tiling(8, 1, 1, columns, 1)
    if gated:
        return Tiling(4, 2, 1, 128, 1) if rows <= 64 else Tiling(8, 1, 1, 128, 2)
    if out > 32 * MULTIPROCESSORS:
        return Tiling(8, columns // 128, 1, 128, 2)
    if out > 16 * MULTIPROCESSORS or rows > 64:
        return Tiling(4, columns // 64, 1, 128, 2)
    return Tiling(4, 1, 1, 128, 8)


def choose_tiling(rows: int, weights: Sequence[Any], gated: bool) -> Tiling:
    """From sweeps on an H100. Few weight rows need their width split to fill the chip; many activation rows need
    tall blocks, since each block stages all of them."""
    packed, width = isinstance(weights[0], Packed), weights[0].shape[1]
    out = sum(weight.shape[0] for weight in weights) // (1 + gated)
    tall = gated or out > 8192
    if rows > 48:
        return _for_warpgroups(rows, out, gated)._replace(warpgroups=True)
    if rows <= 4:
        if tall:
            return Tiling(2, 2, 1, 128, 1) if width < 4096 or rows > 1 else Tiling(1, 4, 1, 128, 1)
        if out > 4224:
            return Tiling(1, 4, 1, 256 if packed and rows < 3 else 128, 1)
        if out <= 2112 and width >= 4096:
            return Tiling(1, 16, 1, 128, 1)
        return Tiling(1, 8 if width > 1024 else 4, 1, 256 if packed and rows < 3 and width > 4096 else 128, 1)
    if rows <= 24:
        if tall:
            return Tiling(4, 2, 1, 128, 1)
        return (
            Tiling(4, 4, 1, 128, 1)
            if out > 4224
            else Tiling(2, 8, 1, 128, 1)
            if out > 2112
            else Tiling(1, 8, 1, 128, 1)
        )
    if tall:
        return Tiling(8, 1, 1, 256, 1) if out > 8192 else Tiling(4, 2, 1, 128, 1)
    return Tiling(4, 4, 1, 128, 1) if out > 4224 else Tiling(2, 4, 2 if out > 2112 else 1, 128, 2)


class Stream(NamedTuple):
    tile: int  # rows of each weight that a block takes
    splits: int  # blocks that split the width
    stages: int  # steps in flight


def choose_stream(rows: int, width: int, outs: Sequence[int], gated: bool) -> Stream:
    """Tiles as even as can be over the multiprocessors. Every block reads its columns of the activations, so the tiles
    of a lone short weight are kept tall by splitting the width."""
    outs, members = (outs[:1], 2) if gated else (outs, 1)
    most = 64 * MULTIPROCESSORS // outs[0] if len(outs) * members == 1 else 1
    splits = next((count for count in (4, 2) if count <= most and width % (count * DEPTH) == 0), 1)

    def waves(tile: int) -> int:
        return -(-sum(-(-out // tile) for out in outs) * splits // MULTIPROCESSORS)

    tile = min(range(8, min(128 // members, *outs) + 1, 8), key=waves)
    stage = 2 * DEPTH * (round_up(rows, 64) + members * tile)
    return Stream(tile, splits, min(max(SHARED_BYTES // min(waves(tile), 2) // stage, 2), 6))
