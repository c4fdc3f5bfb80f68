"""Random packed matrices, drawn on the device without a dense original."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from combs_jax.quant.packed import FORMATS, SUPER_BLOCK, Packed

# The largest integer scale that each K-quant's blocks can hold.
_LARGEST_SCALE = {"q2_k": 15, "q3_k": 31, "q4_k": 63, "q5_k": 63, "q6_k": 127}


@functools.partial(jax.jit, static_argnames=("kind", "shape"))
def random_packed(key: PRNGKeyArray, index: int, kind: str, shape: tuple[int, int]) -> Packed:
    """The `index`th matrix of a random model, with a mean near 0 and a deviation near `width ** -0.5`."""
    form, (rows, width) = FORMATS[kind], shape
    size_key, sign_key, factor_key, *plane_keys = jax.random.split(jax.random.fold_in(key, index), 3 + len(form.planes))
    planes = tuple(
        jax.random.bits(one, (rows, width * bits // 32), jnp.uint32)
        for one, bits in zip(plane_keys, form.planes, strict=True)
    )
    levels = 2 ** sum(form.planes)
    step = (12 / (levels**2 - 1) / width) ** 0.5  # uniform quants, this far apart, have the wanted deviation
    # A minimum centres the quants. Without one, scales of either sign do.
    terms = jnp.array([1, (levels - 1) / 2][: form.terms], jnp.float32)[None, None]
    sizes = jax.random.uniform(size_key, (rows, width // form.group, 1), minval=0.5, maxval=1)
    if not form.minimum:
        sizes *= jax.random.rademacher(sign_key, sizes.shape, jnp.float32)
    step /= (7 / 12) ** 0.5  # the root mean square of `sizes`
    if not form.two_level:
        return Packed(planes, (sizes * step * terms).reshape(rows, -1).astype(jnp.float16), None, kind)
    scales = jnp.round(sizes * _LARGEST_SCALE[kind]).astype(jnp.int8).repeat(form.terms, axis=-1)
    factors = jax.random.uniform(factor_key, (rows, width // SUPER_BLOCK, 1), minval=0.8, maxval=1.2)
    factors = factors * (step / _LARGEST_SCALE[kind]) * terms
    return Packed(planes, scales.reshape(rows, -1), factors.reshape(rows, -1).astype(jnp.float16), kind)
