"""Float64 references for the kernels and their twins."""

import jax
import jax.numpy as jnp
import numpy as np

from combs_jax.quant import FORMATS, Packed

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
