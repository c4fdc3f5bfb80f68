import jax.numpy as jnp
import numpy as np
import pytest

from combs_jax.kernels.dispatch import has_kernels
from combs_jax.kernels.hopper.products import products
from combs_jax.kernels.hopper.tilings import Tiling
from combs_jax.kernels.matmul import Fused, Operands
from combs_jax.quant import FORMATS
from tests.kernels.references import BFLOAT16, gated, random_weight
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("threads")


def check(rows, width, outs, kinds, *, norm=False, gate=None, bias=False, onto=False, tiling=None):
    rng = np.random.default_rng([rows, width, *outs])
    weights, dense = zip(
        *(random_weight(rng, kind, (out, width)) for kind, out in zip(kinds, outs, strict=True)), strict=True
    )
    x = (rng.normal(size=(rows, width)) * (30 if norm else 1)).astype(np.float32 if norm else jnp.bfloat16)
    gain = rng.normal(size=width).astype(jnp.bfloat16) if norm else None
    biases = tuple(rng.normal(size=out).astype(jnp.bfloat16) if bias else None for out in outs)
    residual = rng.normal(size=(rows, outs[0])).astype(np.float32) if onto else None
    got = products(Operands(x, weights, biases, gain, residual), Fused(100.0, 1.0, gate), tiling)

    x = x.astype(np.float64)
    if norm:
        x = x / np.sqrt(np.mean(x * x) + 100) * (gain.astype(np.float64) + 1)
    want = [
        x @ w.T + (b.astype(np.float64) if bias else 0) + (residual if onto else 0)
        for w, b in zip(dense, biases, strict=True)
    ]
    want = [gated(gate, *want)] if gate else want
    for one, other in zip(got, want, strict=True):
        assert_close(one, other, BFLOAT16)


@pytest.mark.parametrize("kind", ["dense", *FORMATS])
def test_every_format(kind):
    check(3, 768, [40], [kind])


@pytest.mark.parametrize(("rows", "width"), [(1, 576), (2, 896), (9, 1152), (16, 576), (33, 896), (64, 1152), (67, 64)])
def test_odd_shapes(rows, width):
    check(rows, width, [50], ["q5_0"], onto=True)


def test_mixed_formats_behind_a_norm():
    check(1, 2304, [48, 16, 17], ["q4_k", "dense", "q6_k"], norm=True, bias=True)


@pytest.mark.parametrize(("rows", "gate"), [(1, "silu"), (20, "gelu_tanh")])
def test_gate(rows, gate):
    check(rows, 512, [70, 70], ["q4_k", "q8_0"], norm=rows == 1, gate=gate, bias=True)


def test_a_norm_across_a_cluster():
    check(1, 1792, [70], ["q4_k"], norm=True, tiling=Tiling(2, 2, 2, 256, 2))


@pytest.mark.skipif(not has_kernels(), reason="too large to simulate")
@pytest.mark.parametrize(
    ("rows", "width", "out"), [(1, 14336, 4096), (5, 4096, 9001), (16, 4096, 4096), (64, 8192, 2048)]
)
def test_real_sizes(rows, width, out):
    check(rows, width, [out], ["q4_k"], onto=True)
