"""Dense weights times more rows than `products` takes, yet few enough that reading the weights is what takes the time.

Each block streams a few rows of a weight through shared memory, beside the matching columns of the activations.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from combs_jax.cache.store import round_up
from combs_jax.kernels.hopper import arrays
from combs_jax.kernels.hopper.products import is_bfloat16, is_plain_gate
from combs_jax.kernels.hopper.tilings import DENSE_ROWS, DEPTH, STREAMED_ROWS, Stream, choose_stream
from combs_jax.kernels.matmul import Fused, Operands
from combs_jax.quant import Packed


def applies(operands: Operands, fused: Fused) -> bool:
    (rows, width), weights = operands.x.shape, operands.weights
    dense = is_bfloat16(operands) and not any(isinstance(weight, Packed) for weight in weights)
    shaped = width % DEPTH == 0 and all(weight.shape[0] % 8 == 0 for weight in weights)
    gated = fused.gate is None or is_plain_gate(operands, fused)
    return dense and shaped and gated and DENSE_ROWS < rows <= STREAMED_ROWS


def _partial_sums(
    x: Array, weights: tuple[Array, ...], gate: str | None, stream: Stream, interpret: Any
) -> list[Array]:
    """`[splits, rows, out]` for each result. The rows are rounded up to 64, and the added ones hold anything."""
    (rows, width), (tile, splits, stages) = x.shape, stream
    groups = [(0, 1)] if gate else [(member,) for member in range(len(weights))]
    outs, members = [len(weights[group[0]]) for group in groups], len(groups[0])
    counts, steps, tall = [pl.cdiv(out, tile) * splits for out in outs], width // (DEPTH * splits), round_up(rows, 64)

    def kernel(x_ref: Any, *refs: Any) -> None:
        w_refs, out_refs, (x_tiles, w_tiles, ready) = refs[: len(weights)], refs[len(weights) : -3], refs[-3:]

        def run(group: tuple[int, ...], out_ref: Any, block: Array) -> None:
            first = arrays.first_column(lax.div(block, splits), out_ref.shape[2], tile)  # overlaps store equal values
            own, split = pl.ds(pl.multiple_of(first, 8), tile), lax.rem(block, splits)

            def fetch(step: Array) -> None:
                stage, part = lax.rem(step, stages), pl.ds((step * splits + split) * DEPTH, DEPTH)
                plgpu.copy_gmem_to_smem(x_ref.at[:, part], x_tiles.at[stage, pl.ds(0, rows)], ready.at[stage])
                for index, member in enumerate(group):
                    target = w_tiles.at[stage, pl.ds(index * tile, tile)]
                    plgpu.copy_gmem_to_smem(w_refs[member].at[own, part], target, ready.at[stage])

            def multiply(sums: Any) -> Array:
                @pl.loop(0, steps)
                def one_step(step: Array) -> None:
                    stage = lax.rem(step, stages)
                    plgpu.barrier_wait(ready.at[stage])
                    plgpu.wgmma(sums, x_tiles.at[stage], w_tiles.at[stage].T)
                    plgpu.wgmma_wait(0)
                    pl.when(step + stages < steps)(lambda: fetch(step + stages))

                return sums[...]

            pl.loop(0, min(stages, steps))(fetch)
            sums = pl.run_scoped(multiply, plgpu.ACC((tall, members * tile), jnp.float32))
            arrays.store(out_ref.at[split, :, own], arrays.gated(gate, sums) if gate else sums)

        block = lax.axis_index("block")
        for group, out_ref, count in zip(groups, out_refs, counts, strict=True):
            pl.when((block >= 0) & (block < count))(functools.partial(run, group, out_ref, block))
            block -= count

    shapes = [(stages, tall, DEPTH), (stages, members * tile, DEPTH)]
    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((splits, tall, out), jnp.bfloat16 if gate else jnp.float32) for out in outs],
        scratch_types=[
            *(plgpu.SMEM(shape, x.dtype, transforms=arrays.SWIZZLED) for shape in shapes),
            plgpu.Barrier(num_arrivals=1 + members, num_barriers=stages),
        ],
        grid=(sum(counts),),
        grid_names=("block",),
        kernel_name="streamed_products",
        compiler_params=arrays.compiler_params(),
        interpret=interpret,
    )(x, *weights)


@functools.partial(jax.jit, static_argnums=(1, 2))
def streamed_products(operands: Operands, fused: Fused, interpret: Any = None) -> list[Array]:
    """What `products` gives. XLA fuses the additions here into the norm that follows them."""
    (rows, width), weights = operands.x.shape, operands.weights
    stream = choose_stream(rows, width, [len(weight) for weight in weights], fused.gate is not None)
    x = jnp.pad(operands.x, ((0, -rows % 8), (0, 0)))
    results = []
    for parts, bias in zip(_partial_sums(x, weights, fused.gate, stream, interpret), operands.biases, strict=False):
        terms = [*parts[:, :rows], None if bias is None else bias.astype(jnp.float32)[None], operands.onto]
        results.append(functools.reduce(jnp.add, [term for term in terms if term is not None]))
    return results
