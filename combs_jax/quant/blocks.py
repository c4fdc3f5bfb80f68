"""GGUF's blocks of bytes to the device layout and back, without loss. One table serves both directions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, UInt8

from combs_jax.quant.packed import FORMATS, Packed

WEIGHTS_AT_ONCE = 2**26  # bounds the temporaries of a large matrix


class Bits(NamedTuple):
    """Some bits of every value. Each `span` bytes hold `span` values in their lowest bits, then the next `span`."""

    offset: int
    bits: int
    span: int


class Block(NamedTuple):
    """Where a type's block keeps what."""

    size: int
    floats: int  # the offset of its float16 scale or factor, which a minimum's follows
    quants: tuple[Bits, ...]  # lowest bits first
    scales: tuple[Bits, ...] = ()  # of a K-quant; none: the twelve bytes at _SIX_BIT
    scale_zero: int = 0


BLOCKS = {
    "q4_0": Block(18, 0, (Bits(2, 4, 16),)),
    "q4_1": Block(20, 0, (Bits(4, 4, 16),)),
    "q5_0": Block(22, 0, (Bits(6, 4, 16), Bits(2, 1, 1))),
    "q5_1": Block(24, 0, (Bits(8, 4, 16), Bits(4, 1, 1))),
    "q8_0": Block(34, 0, (Bits(2, 8, 1),)),
    "q2_k": Block(84, 80, (Bits(16, 2, 32),), (Bits(0, 4, 1),)),
    "q3_k": Block(110, 108, (Bits(32, 2, 32), Bits(0, 1, 32)), (Bits(96, 4, 8), Bits(104, 2, 4)), scale_zero=32),
    "q4_k": Block(144, 0, (Bits(16, 4, 32),)),
    "q5_k": Block(176, 0, (Bits(48, 4, 32), Bits(16, 1, 32))),
    "q6_k": Block(210, 208, (Bits(0, 4, 64), Bits(128, 2, 32)), (Bits(192, 8, 1),)),
}
_SIX_BIT = slice(4, 16)


def _shifts(bits: int) -> Array:
    return jnp.arange(0, 8, bits, dtype=jnp.uint8)[None, None, :, None]


def _gather(blocks: Array, fields: tuple[Bits, ...], count: int) -> Array:
    """`count` values from each block."""
    values, low = jnp.zeros((len(blocks), count), jnp.uint8), 0
    for offset, bits, span in fields:
        stored = blocks[:, offset : offset + count * bits // 8].reshape(len(blocks), -1, 1, span)
        values |= ((stored >> _shifts(bits)) & (2**bits - 1)).reshape(values.shape) << low
        low += bits
    return values


def _scatter(values: Array, fields: tuple[Bits, ...]) -> dict[int, Array]:
    """The bytes that hold `values`, by their offsets."""
    pieces, low = {}, 0
    for offset, bits, span in fields:
        own = ((values >> low) & (2**bits - 1)).reshape(len(values), -1, 8 // bits, span)
        pieces[offset] = (own << _shifts(bits)).sum(2, dtype=jnp.uint8).reshape(len(values), -1)
        low += bits
    return pieces


def _gather_six_bit(stored: Array) -> Array:
    """Eight pairs of scale and minimum. The last four keep their top two bits above the first four."""
    first = stored[:, :8].reshape(-1, 2, 4).swapaxes(1, 2).reshape(-1, 8)
    return jnp.concatenate([first & 63, _gather(stored, (Bits(8, 4, 1),), 8) | first >> 6 << 4], axis=1)


def _scatter_six_bit(scales: Array) -> Array:
    first, last = scales[:, :8], scales[:, 8:]
    shared = (first | last >> 4 << 6).reshape(-1, 4, 2).swapaxes(1, 2).reshape(-1, 8)
    return jnp.concatenate([shared, *_scatter(last, (Bits(8, 4, 1),)).values()], axis=1)


def _flip_signs(kind: str, quants: Array, floats: Array) -> tuple[Array, Array]:
    """Q8_0's quants are signed, and Q4_1 and Q5_1 add their minimum where the layout subtracts it."""
    if FORMATS[kind].minimum and not FORMATS[kind].two_level:
        floats ^= jnp.array([[0, 0, 0, 128]], jnp.uint8)
    return quants ^ 128 if kind == "q8_0" else quants, floats


def _decode_row(kind: str, row: Array) -> Packed:
    form, block = FORMATS[kind], BLOCKS[kind]
    blocks = row.reshape(-1, block.size)
    quants, floats = _gather(blocks, block.quants, form.block), blocks[:, block.floats : block.floats + 2 * form.terms]
    quants, floats = _flip_signs(kind, quants, floats)
    floats = lax.bitcast_convert_type(floats.reshape(-1, 2), jnp.float16)
    if not form.two_level:
        return jax.tree.map(jnp.ravel, Packed.from_quants(kind, quants, floats, None))
    count = form.block // form.group * form.terms
    scales = _gather(blocks, block.scales, count) if block.scales else _gather_six_bit(blocks[:, _SIX_BIT])
    signed = lax.bitcast_convert_type(scales, jnp.int8) - block.scale_zero
    return jax.tree.map(jnp.ravel, Packed.from_quants(kind, quants, signed, floats))


def _encode_row(row: Packed) -> Array:
    form, block = row.format, BLOCKS[row.kind]
    quants = row.quants().astype(jnp.uint8).reshape(-1, form.block)
    floats = lax.bitcast_convert_type(row.scales if row.factors is None else row.factors, jnp.uint8)
    quants, floats = _flip_signs(row.kind, quants, floats.reshape(len(quants), -1))
    pieces = {block.floats: floats, **_scatter(quants, block.quants)}
    if form.two_level:
        scales = lax.bitcast_convert_type(row.scales + block.scale_zero, jnp.uint8).reshape(len(quants), -1)
        pieces |= _scatter(scales, block.scales) if block.scales else {_SIX_BIT.start: _scatter_six_bit(scales)}
    return jnp.concatenate([pieces[offset] for offset in sorted(pieces)], axis=1).ravel()


def _each_row(function: Callable[[Any], Any], matrix: Any, width: int) -> Any:
    rows = max(1, WEIGHTS_AT_ONCE // width)
    return jax.vmap(function)(matrix) if matrix.shape[0] <= rows else lax.map(function, matrix, batch_size=rows)


@functools.partial(jax.jit, static_argnames=("kind", "dtype"))
def from_blocks(blocks: UInt8[Array, "out bytes"], kind: str, dtype: DTypeLike | None = None) -> Packed | Array:
    """The matrix that GGUF blocks hold: packed, or dense if `dtype` is given."""

    def convert(row: Array) -> Packed | Array:
        packed = _decode_row(kind, row)
        return packed if dtype is None else packed.unpack(dtype)

    return _each_row(convert, blocks, blocks.shape[1] // BLOCKS[kind].size * FORMATS[kind].block)


@jax.jit
def to_blocks(matrix: Packed) -> UInt8[Array, "out bytes"]:
    return _each_row(_encode_row, matrix, matrix.shape[1])
