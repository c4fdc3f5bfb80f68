"""Matrix products in plain JAX, in the forms that each backend runs fastest."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from combs_jax.kernels.dispatch import has_kernels, on_cpu, with_twin
from combs_jax.quant import Packed
from combs_jax.sharding.meshes import parts
from combs_jax.sharding.programs import current_mesh

UNPACKED_AT_ONCE = 2**27  # weights; a larger packed matrix, which only a head is, is multiplied in parts


class Operands(NamedTuple):
    x: Array  # [rows, width] in the activations' dtype; with a gain, one float32 row
    weights: tuple[Any, ...]
    biases: tuple[Array | None, ...]
    gain: Array | None  # the norm's weight
    onto: Array | None  # float32 [rows, out]


class Fused(NamedTuple):
    norm_eps: float
    norm_offset: float
    gate: str | None  # with a gate, the two weights give one result


def fused_products(
    operands: Operands, fused: Fused, dtype: DTypeLike, twin: Callable[[Operands], list[Array]]
) -> list[Array]:
    """What `twin` computes, through the kernel where that applies."""
    if has_kernels() and dtype == jnp.bfloat16:
        from combs_jax.kernels.hopper import gated_matmul, products, streamed_products

        def gated(operands: Operands) -> list[Array]:
            x, weights = lax.optimization_barrier((operands.x, operands.weights))
            dense = (w.unpack(x.dtype) if isinstance(w, Packed) else w for w in weights)
            return [gated_matmul.gated_matmul(x, *dense, gate=fused.gate)]

        if products.applies(operands, fused):
            return with_twin(lambda operands: products.products(operands, fused), twin)(operands)
        if streamed_products.applies(operands, fused):
            return with_twin(lambda operands: streamed_products.streamed_products(operands, fused), twin)(operands)
        if gated_matmul.applies(operands, fused):
            return with_twin(gated, twin)(operands)
    return twin(operands)


def product(x: Float[Array, "rows width"], w: Array | Packed, dtype: DTypeLike) -> Float[Array, "rows out"]:
    """`matmul`, through a kernel where one applies. Kernels give float32."""
    if dtype != jnp.float32:
        return matmul(x, w, dtype)
    alone = Operands(x, (w,), (None,), None, None)
    return fused_products(alone, Fused(0.0, 0.0, None), x.dtype, lambda given: [matmul(given.x, *given.weights)])[0]


def contract(subscripts: str, a: Array, b: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """An einsum that accumulates in float32, and never rounds float32 operands to TF32 or bfloat16."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)


def matmul(
    x: Float[Array, "rows width"], w: Array | Packed, dtype: DTypeLike = jnp.float32
) -> Float[Array, "rows out"]:
    """`x @ w.T`, as `dtype`."""
    if isinstance(w, Packed):
        return _packed_matmul(x, w, dtype)
    # XLA first converts a bfloat16 matrix to float32 for one row without Triton, and on a CPU for a bfloat16 result.
    padded = jnp.pad(x, ((0, 1), (0, 0))) if len(x) == 1 and (on_cpu() or x.dtype != jnp.float32) else x
    return contract("ri,oi->ro", padded, w.astype(x.dtype), jnp.float32 if on_cpu() else dtype)[: len(x)].astype(dtype)


@jax.custom_batching.custom_vmap
def _zero_from(value: Array) -> Array:
    """Zero, in a way that the compiler does not see through."""
    return lax.population_count(lax.bitcast_convert_type(value.astype(jnp.float32), jnp.uint32)) >> 6


_zero_from.def_vmap(lambda size, batched, values: (_zero_from(values[0]), False))  # or the weights would be batched


def _in_turn(x: Array, w: Packed, earlier: list[Array]) -> tuple[Array, Packed, list[Array]]:
    """Ties weights to the activations, or XLA would unpack every layer before the first one runs."""
    # The barrier has no effect on a CPU before JAX 0.11, so the tie must be real. On a mesh it would cost a message.
    if on_cpu() and jax.__version_info__ < (0, 11) and current_mesh() is None:
        zero = _zero_from(lax.stop_gradient(x[0, 0]))
        w = dataclasses.replace(w, planes=tuple(plane ^ zero for plane in w.planes))
    return lax.optimization_barrier((x, w, earlier))


def _packed_matmul(x: Array, w: Packed, dtype: DTypeLike) -> Array:
    out, width = w.shape
    if x.shape[0] == 1 and not on_cpu():  # XLA fuses unpacking into a reduction, though not into a product
        return jax.checkpoint(lambda x, w: (w.unpack() * x).sum(-1))(x.astype(jnp.float32), w)[None].astype(dtype)
    step = out if parts(current_mesh(), "vocab", out) > 1 else max(1, UNPACKED_AT_ONCE // width)  # in parts already
    results: list[Array] = []
    # The backward pass unpacks again, rather than keep every layer unpacked.
    product = jax.checkpoint(lambda x, part: matmul(x, part.unpack(x.dtype), dtype))
    for first in range(0, out, step):
        x, part, results = _in_turn(x, w[first : first + step], results)
        results.append(product(x, part))
    return jnp.concatenate(results, axis=1)
