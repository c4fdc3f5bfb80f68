"""The forms that a weight matrix can take in the params pytree."""

from typing import Any, TypeAlias

import jax
from flax import struct
from jaxtyping import Array, Float

from combs_jax.quant import Packed


@struct.dataclass
class LowRank:
    """`base + scale * b @ a`, kept apart: a LoRA adapter over a dense or packed matrix."""

    base: Array | Packed
    a: Float[Array, "rank in"]
    b: Float[Array, "out rank"]
    scale: float = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


Weight: TypeAlias = Array | Packed | LowRank


def is_weight(node: Any) -> bool:
    """An `is_leaf` for tree functions that should see whole weights."""
    return isinstance(node, Packed | LowRank)


def nbytes(tree: Any) -> int:
    """The bytes of a pytree's arrays, real or abstract."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:,.2f} {unit}"
    return f"{count / 1e3:,.1f} kB"
