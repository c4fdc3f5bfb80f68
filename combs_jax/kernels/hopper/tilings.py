"""How the product kernel divides its work, by shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from combs_jax.quant import Packed

# The most rows for which the kernel beats the library's product.
DENSE_ROWS = 16
PACKED_ROWS = 128
ROWS_AT_ONCE = 64  # more would not fit in registers


class Tiling(NamedTuple):
    row_warps: int  # warps side by side over the weight's rows
    column_warps: int  # warps that split the width
    tiles: int  # of 16 rows, for each warp and weight
    columns: int  # that a warp takes in a round; a multiple of 128
    splits: int  # blocks of a cluster, which split the width further

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.column_warps

    @property
    def block_rows(self) -> int:
        return 16 * self.row_warps * self.tiles


def choose_tiling(rows: int, weights: Sequence[Any], gated: bool) -> Tiling:
    """From sweeps on an H100. Few weight rows need their width split to fill the chip; many activation rows need
    tall blocks, since each block stages all of them."""
    packed, width = isinstance(weights[0], Packed), weights[0].shape[1]
    out = sum(weight.shape[0] for weight in weights) // (1 + gated)
    tall = gated or out > 8192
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
