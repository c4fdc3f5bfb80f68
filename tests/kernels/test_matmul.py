import jax
import numpy as np
import pytest

from combs_jax.kernels import matmul
from combs_jax.quant import FORMATS
from tests.kernels.references import random_weight
from tests.support import assert_close


@pytest.mark.parametrize("kind", FORMATS)
def test_the_one_row_product_of_accelerators(kind, monkeypatch):
    monkeypatch.setattr(matmul, "on_cpu", lambda: False)
    rng = np.random.default_rng(0)
    (weight, dense), x = random_weight(rng, kind, (24, 512)), rng.normal(size=(1, 512)).astype(np.float32)
    assert_close(jax.jit(lambda *args: matmul.matmul(*args))(x, weight), x @ dense.T, 1e-5)


def test_a_large_packed_matrix_is_multiplied_in_parts(monkeypatch):
    monkeypatch.setattr(matmul, "UNPACKED_AT_ONCE", 10 * 256)
    rng = np.random.default_rng(0)
    (weight, dense), x = random_weight(rng, "q6_k", (24, 256)), rng.normal(size=(3, 256)).astype(np.float32)
    assert_close(jax.jit(lambda *args: matmul.matmul(*args))(x, weight), x @ dense.T, 1e-5)


@pytest.mark.parametrize(("dtype", "rows"), [("bfloat16", 2), ("float32", 1)])
def test_accelerators_pad_a_single_row_in_bfloat16_alone(monkeypatch, dtype, rows):
    monkeypatch.setattr(matmul, "on_cpu", lambda: False)
    x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((1, 64), (24, 64)))
    program = jax.make_jaxpr(lambda *args: matmul.matmul(*args))(x, w)
    (product,) = (one for one in program.eqns if one.primitive.name == "dot_general")
    assert (product.invars[0].aval.shape, program.out_avals[0].shape) == ((rows, 64), (1, 24))
