import gguf
import jax
import numpy as np
import pytest

from combs_jax.quant import FORMATS, Packed, blocks
from combs_jax.quant.blocks import BLOCKS, from_blocks, to_blocks
from combs_jax.quant.random import random_packed
from combs_jax.quant.rounding import SIMPLE_KINDS, round_to
from combs_jax.weights import nbytes

SHAPE = (7, 512)
unpack = jax.jit(Packed.unpack)


def ggml(kind):
    return gguf.GGMLQuantizationType[kind.upper()]


def random_blocks(kind, shape=SHAPE):
    """Random bytes, but for finite float16 scales, some of them subnormal."""
    rng, block, terms = np.random.default_rng(0), BLOCKS[kind], FORMATS[kind].terms
    stored = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, ggml(kind)), np.uint8).reshape(-1, block.size)
    floats = rng.normal(size=(len(stored), terms)) * 10.0 ** rng.integers(-6, 1, (len(stored), 1))
    stored[:, block.floats : block.floats + 2 * terms] = floats.astype(np.float16).view(np.uint8)
    return stored.reshape(shape[0], -1)


@pytest.mark.parametrize("kind", FORMATS)
def test_unpacking_equals_the_gguf_package_and_loses_no_bit(kind):
    stored = random_blocks(kind)
    packed = from_blocks(stored, kind)
    np.testing.assert_array_equal(unpack(packed), gguf.dequantize(stored, ggml(kind)))
    np.testing.assert_array_equal(to_blocks(packed), stored)
    layout = jax.tree.map(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype), packed)
    assert layout == Packed.abstract(kind, SHAPE)
    assert nbytes(packed) <= (1.2 if kind == "q2_k" else 1.04) * stored.nbytes


def test_a_large_matrix_goes_in_parts(monkeypatch):
    monkeypatch.setattr(blocks, "WEIGHTS_AT_ONCE", 4 * 256)
    stored = random_blocks("q6_k", (11, 256))
    np.testing.assert_array_equal(to_blocks(from_blocks(stored, "q6_k")), stored)
    np.testing.assert_array_equal(from_blocks(stored, "q6_k", "float32"), gguf.dequantize(stored, ggml("q6_k")))


@pytest.mark.parametrize("kind", SIMPLE_KINDS)
def test_rounding_equals_the_gguf_package(kind):
    matrix = np.random.default_rng(1).normal(size=SHAPE).astype(np.float32)
    matrix[0, :32], matrix[1, :32] = 0, 3
    np.testing.assert_array_equal(to_blocks(round_to(jax.device_put(matrix), kind)), gguf.quantize(matrix, ggml(kind)))


@pytest.mark.parametrize("kind", ["q4_0", "q3_k", "q4_k"])
def test_random_matrices_have_a_sensible_spread_and_fit_real_blocks(kind):
    packed = random_packed(jax.random.key(0), 0, kind, SHAPE)
    values = np.asarray(unpack(packed))
    assert abs(values.mean()) < 0.06 * values.std()
    assert values.std() == pytest.approx(SHAPE[1] ** -0.5, rel=0.15)
    np.testing.assert_array_equal(gguf.dequantize(np.asarray(to_blocks(packed)), ggml(kind)), values)
