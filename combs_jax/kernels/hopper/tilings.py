"""How the product kernel divides its work, by shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from combs_jax.quant import Packed

# The most rows for which the kernel beats the library's product.
DENSE_ROWS = 16
PACKED_ROWS = 64


class Tiling(NamedTuple):
    row_warps: int  # warps side by side over the weight's rows
    column_warps: int  # warps that split the width
    tiles: int  # of 16 rows, for each warp and weight
    columns: int  # that a warp takes in a round; a multiple of 128
    splits: int  # blocks of a cluster, which split the width further
    ahead: int  # rounds fetched into the L2 cache while the kernel before still runs

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.column_warps

    @property
    def block_rows(self) -> int:
        return 16 * self.row_warps * self.tiles


def choose_tiling(rows: int, weights: Sequence[Any], gated: bool) -> Tiling:
    packed = isinstance(weights[0], Packed)
    out = sum(w.shape[0] for w in weights) // (1 + gated)
    if rows <= 8:
        return Tiling(1, 4 if out > 8192 or rows > 4 else 8, 1, 256 if packed and not gated and rows < 3 else 128, 1, 2)
    if rows <= 16:
        return Tiling(2, 4, 1, 128, 1 if out > 8192 else 2, 2)
    return Tiling(4, 1, 1 if gated else 2, 128, 2 if gated else 1 if out > 30000 else 8, 2)
