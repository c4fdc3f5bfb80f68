import jax.numpy as jnp
import numpy as np
import pytest

from combs_jax.kernels.dispatch import has_kernels
from combs_jax.kernels.hopper.gated_matmul import gated_matmul
from tests.kernels.references import BFLOAT16, gated
from tests.support import assert_close

LARGE = pytest.mark.skipif(not has_kernels(), reason="too large to interpret")


@pytest.mark.parametrize(
    ("rows", "width", "out", "gate"),
    [(512, 320, 256, "gelu_tanh"), pytest.param(2560, 1152, 6912, "silu", marks=LARGE)],
)
def test_against_float64(interpret, rows, width, out, gate):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, width)).astype(jnp.bfloat16)
    weights = (rng.normal(size=(2, out, width)) * 2 * width**-0.5).astype(jnp.bfloat16)
    want = gated(gate, *(np.float64(x) @ np.float64(weight).T for weight in weights))
    assert_close(gated_matmul(x, *weights, gate=gate, interpret=interpret), want, BFLOAT16)
