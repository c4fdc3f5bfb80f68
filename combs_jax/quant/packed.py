"""The one device layout that holds every packed GGUF type without loss.

A weight is `scale * (quant - zero) - minimum`. Every array is row-major with one row a weight row, and each run of 32
columns owns whole words, so rows and columns can be sliced, gathered and sharded as in a dense matrix.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

RUN = 32  # columns that own whole words in every plane
SUPER_BLOCK = 256  # columns that share a K-quant's float16 factors


@dataclasses.dataclass(frozen=True)
class Format:
    """How a GGUF type fills the layout."""

    planes: tuple[int, ...]  # the bits of a quant that each plane holds, lowest first
    zero: int
    group: int = 32  # columns that share a scale
    minimum: bool = False
    two_level: bool = False  # int8 scales, multiplied by float16 factors

    @property
    def block(self) -> int:
        """The width of a row is a multiple of this."""
        return SUPER_BLOCK if self.two_level else RUN

    @property
    def terms(self) -> int:
        """Numbers stored for each group: a scale, and perhaps a minimum after it."""
        return 1 + self.minimum


FORMATS = {
    "q4_0": Format((4,), 8),
    "q4_1": Format((4,), 0, minimum=True),
    "q5_0": Format((4, 1), 16),
    "q5_1": Format((4, 1), 0, minimum=True),
    "q8_0": Format((8,), 128),
    "q2_k": Format((2,), 0, group=16, minimum=True, two_level=True),
    "q3_k": Format((2, 1), 4, group=16, two_level=True),
    "q4_k": Format((4,), 0, minimum=True, two_level=True),
    "q5_k": Format((4, 1), 0, minimum=True, two_level=True),
    "q6_k": Format((4, 2), 32, group=16, two_level=True),
}


def field_shifts(bits: int) -> Array:
    """Where a word keeps each of its columns.

    Even columns fill the low half and odd ones the high half, so one shift and mask yields two neighbours as the two
    halves of a register, which is what a tensor core takes.
    """
    column = jnp.arange(32 // bits, dtype=jnp.uint32)
    return column // 2 * bits + column % 2 * 16


@struct.dataclass
class Packed:
    """A quantized matrix `[out, in]`."""

    planes: tuple[Array, ...]  # uint32 [out, in * bits / 32] each
    scales: Array  # [out, in / group * terms]: float16, or int8 when two-level
    factors: Array | None  # float16 [out, in / 256 * terms] when two-level
    kind: str = struct.field(pytree_node=False)

    @property
    def format(self) -> Format:
        return FORMATS[self.kind]

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, words = self.planes[0].shape
        return (*rows, words * 32 // self.format.planes[0])

    @classmethod
    def abstract(cls, kind: str, shape: tuple[int, ...]) -> "Packed":
        """The shapes and dtypes of a matrix's arrays."""
        form, (rows, width) = FORMATS[kind], shape

        def part(columns: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, columns), dtype)

        planes = tuple(part(width * bits // 32, jnp.uint32) for bits in form.planes)
        scales = part(width // form.group * form.terms, jnp.int8 if form.two_level else jnp.float16)
        factors = part(width // SUPER_BLOCK * form.terms, jnp.float16) if form.two_level else None
        return cls(planes, scales, factors, kind)  # type: ignore[arg-type]

    @classmethod
    def from_quants(cls, kind: str, quants: Int[Array, "out width"], scales: Array, factors: Array | None) -> "Packed":
        """Packs unsigned quants, one a column."""
        planes, rest = [], quants.astype(jnp.uint32)
        for bits in FORMATS[kind].planes:
            fields = (rest & (2**bits - 1)).reshape(quants.shape[0], -1, 32 // bits)
            planes.append((fields << field_shifts(bits)[None, None]).sum(-1, dtype=jnp.uint32))
            rest >>= bits
        return cls(tuple(planes), scales, factors, kind)

    def quants(self) -> Int[Array, "*out width"]:
        """The unsigned quants, one a column."""
        total, low = jnp.zeros(self.shape, jnp.uint32), 0
        for bits, plane in zip(self.format.planes, self.planes, strict=True):
            shifts = jnp.expand_dims(field_shifts(bits), range(plane.ndim))
            total |= (((plane[..., None] >> shifts) & (2**bits - 1)) << low).reshape(self.shape)
            low += bits
        return total.astype(jnp.int32)

    def unpack(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "*out width"]:
        form, rows = self.format, self.shape[:-1]
        terms = self.scales.astype(jnp.float32)
        if self.factors is not None:
            factors = self.factors.astype(jnp.float32).reshape(*rows, -1, 1, form.terms)
            terms = terms.reshape(*rows, -1, SUPER_BLOCK // form.group, form.terms) * factors
        terms = terms.reshape(*rows, -1, form.terms)
        values = (self.quants() - form.zero).astype(jnp.float32).reshape(*rows, -1, form.group) * terms[..., :1]
        if form.minimum:
            values -= terms[..., 1:]
        return values.reshape(self.shape).astype(dtype)

    def __getitem__(self, rows: slice | Array) -> "Packed":
        return jax.tree.map(lambda part: part[rows], self)

    def __repr__(self) -> str:
        return f"Packed({self.kind}, shape={self.shape})"
