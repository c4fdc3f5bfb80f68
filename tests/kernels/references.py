"""Float64 references for the kernels and their twins."""

import jax
import jax.numpy as jnp
import numpy as np

from combs_jax.kernels.matmul import Fused, Operands
from combs_jax.quant import FORMATS, Packed
from tests.support import assert_close

BFLOAT16 = 6e-3  # a few roundings of 2 ** -9 each


def random_weight(rng, kind, shape):
    """A weight, and its values in float64."""
    if kind == "dense":
        weight = (rng.normal(size=shape) * shape[1] ** -0.5).astype(jnp.bfloat16)
        return weight, weight.astype(np.float64)
    form = FORMATS[kind]
    size = shape[1] ** -0.5 / 2 ** sum(form.planes) / (32 if form.two_level else 1)

    def fill(part):
        if part.dtype == np.float16:
            spread = np.tile([1, 2 ** (sum(form.planes) - 1)][: form.terms], part.shape[1] // form.terms)
            return (rng.uniform(-4, 4, part.shape) * size * spread).astype(np.float16)
        return rng.integers(np.iinfo(part.dtype).min, np.iinfo(part.dtype).max, part.shape, part.dtype, endpoint=True)

    weight = jax.tree.map(fill, Packed.abstract(kind, shape))
    with jax.default_device(jax.devices("cpu")[0]):
        return weight, np.asarray(jax.jit(Packed.unpack)(weight), np.float64)


def gated(gate, x, values):
    if gate == "silu":
        return x / (1 + np.exp(-x)) * values
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) * values


def check_products(kernel, rows, width, outs, kinds, *, norm=False, gate=None, bias=False, onto=False):
    rng = np.random.default_rng([rows, width, *outs])
    weights, dense = zip(
        *(random_weight(rng, kind, (out, width)) for kind, out in zip(kinds, outs, strict=True)), strict=True
    )
    x = (rng.normal(size=(rows, width)) * (30 if norm else 1)).astype(np.float32 if norm else jnp.bfloat16)
    gain = rng.normal(size=width).astype(jnp.bfloat16) if norm else None
    biases = tuple(rng.normal(size=out).astype(jnp.bfloat16) if bias else None for out in outs)
    residual = rng.normal(size=(rows, outs[0])).astype(np.float32) if onto else None
    got = kernel(Operands(x, weights, biases, gain, residual), Fused(100.0, 1.0, gate))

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
