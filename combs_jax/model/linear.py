"""The one `linear`, and the projections that the decoder builds from it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from combs_jax.kernels.dispatch import on_cpu
from combs_jax.kernels.matmul import matmul
from combs_jax.model.norms import rms_norm
from combs_jax.spec import ArchSpec
from combs_jax.weights import LowRank, Weight

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


def linear(x: Float[Array, "*rows width"], w: Weight, dtype: DTypeLike = jnp.float32) -> Float[Array, "*rows out"]:
    """`x @ w.T` for a weight in any form, accumulated in float32 and given as `dtype`."""
    if isinstance(w, LowRank):
        update = linear(linear(x.astype(jnp.float32), w.a), w.b)
        return (linear(x, w.base) + w.scale * update).astype(dtype)
    return matmul(x.reshape(-1, x.shape[-1]), w, dtype).reshape(*x.shape[:-1], w.shape[0])


@dataclasses.dataclass(frozen=True)
class Projections:
    """Products with named weights. Each method takes the steps next to its product, so that a kernel can fuse them."""

    spec: ArchSpec
    weights: Mapping[str, Any]
    dtype: np.dtype  # of the activations that enter a product

    def _plain(self, x: Array, names: tuple[str, ...], norm: str | None, dtype: DTypeLike) -> list[Array]:
        x = rms_norm(self.spec, x, self.weights.get(norm) if norm else None).astype(self.dtype)
        results = []
        for name in names:
            y, bias = linear(x, self.weights[name], dtype).astype(jnp.float32), self.weights.get(f"{name}_bias")
            results.append(y if bias is None else y + jnp.broadcast_to(bias.astype(jnp.float32), y.shape))
        return results

    @property
    def _inner(self) -> DTypeLike:
        """For products that are rounded soon after. On an accelerator, a narrow result saves memory traffic."""
        return jnp.float32 if on_cpu() else self.dtype

    def many(self, x: Array, names: tuple[str, ...], norm: str) -> list[Array]:
        """The normed `x` through each of several weights."""
        return self._plain(x, names, norm, self._inner)

    def gated(self, x: Array, gate: str, up: str, norm: str) -> Array:
        """`activation(gate(x)) * up(x)` of the normed `x`."""
        gates, values = self._plain(x, (gate, up), norm, self._inner)
        return (ACTIVATIONS[self.spec.activation](gates) * values).astype(self.dtype)

    def one(self, x: Array, name: str, onto: Array | None = None) -> Array:
        """`x` through one weight in float32, added to `onto`."""
        (y,) = self._plain(x, (name,), None, jnp.float32)
        return y if onto is None else onto + y
