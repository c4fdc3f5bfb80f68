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
from combs_jax.kernels.matmul import Fused, Operands, fused_products, product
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
    return product(x.reshape(-1, x.shape[-1]), w, dtype).reshape(*x.shape[:-1], w.shape[0])


@dataclasses.dataclass(frozen=True)
class Projections:
    """Products with named weights. Each method takes the steps next to its product, so that a kernel can fuse them."""

    spec: ArchSpec
    weights: Mapping[str, Any]
    dtype: np.dtype  # of the activations that enter a product

    def many(self, x: Array, names: tuple[str, ...], norm: str) -> list[Array]:
        """The normed `x` through each of several weights."""
        return self._run(x, names, self.weights.get(norm))

    def gated(self, x: Array, gate: str, up: str, norm: str) -> Array:
        """`activation(gate(x)) * up(x)` of the normed `x`."""
        return self._run(x, (gate, up), self.weights.get(norm), gate=self.spec.activation)[0]

    def one(self, x: Array, name: str, onto: Array | None = None) -> Array:
        """`x` through one weight in float32, added to `onto`."""
        return self._run(x, (name,), onto=onto)[0]

    def _run(
        self,
        x: Array,
        names: tuple[str, ...],
        gain: Array | None = None,
        gate: str | None = None,
        onto: Array | None = None,
    ) -> list[Array]:
        rows, spec, dtype = x.shape[:-1], self.spec, self.dtype
        weights, biases = zip(*((self.weights[name], self.weights.get(f"{name}_bias")) for name in names), strict=True)
        x, onto = x.reshape(-1, x.shape[-1]), None if onto is None else onto.reshape(-1, onto.shape[-1])
        if gain is None or x.shape[0] > 1:  # in a kernel every block repeats the norm, which pays for one row only
            x, gain = rms_norm(spec, x, gain).astype(dtype), None
        operands, fused = Operands(x, weights, biases, gain, onto), Fused(spec.norm_eps, spec.norm_offset, gate)
        results = fused_products(operands, fused, dtype, functools.partial(_plain, spec, dtype, gate))
        return [y.reshape(*rows, y.shape[-1]) for y in results]


def _plain(spec: ArchSpec, dtype: np.dtype, gate: str | None, operands: Operands) -> list[Array]:
    x, results = rms_norm(spec, operands.x, operands.gain).astype(dtype), []
    # With many rows on an accelerator, narrow results save memory traffic. Logits are never narrow.
    narrow = (len(operands.weights) > 1 or operands.onto is not None) and x.shape[0] > 256 and not on_cpu()
    for weight, bias in zip(operands.weights, operands.biases, strict=True):
        y = linear(x, weight, dtype if narrow else jnp.float32).astype(jnp.float32)
        y = y if bias is None else y + bias.astype(jnp.float32)[None]
        results.append(y if operands.onto is None else operands.onto + y)
    return [(ACTIVATIONS[gate](results[0]) * results[1]).astype(dtype)] if gate else results
