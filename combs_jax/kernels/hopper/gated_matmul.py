"""`gate(x @ w0.T) * (x @ w1.T)` for many rows, so that the two products never go through memory.

Each block stays on its multiprocessor and works through tiles of the result. One warpgroup copies and two multiply.
The two blocks of a cluster take neighbouring rows, and share each copy of the weights.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from combs_jax.kernels.hopper import arrays
from combs_jax.kernels.hopper.products import is_bfloat16, is_plain_gate
from combs_jax.kernels.hopper.threads import MULTIPROCESSORS
from combs_jax.kernels.matmul import Fused, Operands

ROWS, WORKERS, BLOCKS = 64, 2, 2  # of a warpgroup; warpgroups that multiply; blocks in a cluster
OUT, DEPTH, STAGES = 128, 64, 4  # a tile's columns; the width that a step takes; steps in flight
TALL = ROWS * WORKERS * BLOCKS
BAND = 8  # row tiles that are worked through together, and so stay in the L2 cache
FEWEST_ROWS = 4096  # with fewer, the library's products are as fast


def applies(operands: Operands, fused: Fused) -> bool:
    (rows, width), out = operands.x.shape, operands.weights[0].shape[0]
    plain = is_bfloat16(operands) and is_plain_gate(operands, fused)
    return plain and rows >= FEWEST_ROWS and not (rows % TALL or out % OUT or width % DEPTH)


@functools.partial(jax.jit, static_argnames=("gate", "interpret"))
def gated_matmul(
    x: Float[Array, "rows width"], w0: Array, w1: Array, *, gate: str, interpret: Any = None
) -> Float[Array, "rows out"]:
    (rows, width), out = x.shape, w0.shape[0]
    steps, across, tiles = width // DEPTH, out // OUT, rows // TALL * (out // OUT)
    band = max(size for size in range(1, BAND + 1) if rows // TALL % size == 0)
    clusters = min(MULTIPROCESSORS // BLOCKS, tiles)

    def kernel(x_ref: Any, w0_ref: Any, w1_ref: Any, out_ref: Any, *scratch: Any) -> None:
        x_tiles, w_tiles, out_tiles, ready, done = scratch
        cluster, worker = lax.axis_index("cluster"), lax.axis_index("worker")
        turns = lax.div(tiles - cluster + clusters - 1, clusters)

        def corner(turn: Array) -> tuple[Array, Array]:
            tile = turn * clusters + cluster
            row = lax.div(tile, band * across) * band + lax.rem(tile, band)
            return row * TALL + lax.axis_index("block") * (ROWS * WORKERS), lax.rem(lax.div(tile, band), across) * OUT

        @pl.when(worker == WORKERS)
        def copy() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, turns)
            def copy_tile(turn: Array) -> None:
                row, column = corner(turn)

                @pl.loop(0, steps)
                def copy_step(step: Array) -> None:
                    stage, part = lax.rem(turn * steps + step, STAGES), pl.ds(step * DEPTH, DEPTH)
                    pl.when(turn * steps + step >= STAGES)(lambda: plgpu.barrier_wait(done.at[stage]))
                    plgpu.copy_gmem_to_smem(
                        x_ref.at[pl.ds(row, ROWS * WORKERS), part], x_tiles.at[stage], ready.at[stage]
                    )
                    for index, ref in enumerate((w0_ref, w1_ref)):
                        source, target = ref.at[pl.ds(column, OUT), part], w_tiles.at[stage, pl.ds(index * OUT, OUT)]
                        plgpu.copy_gmem_to_smem(source, target, ready.at[stage], collective_axes="block")

            @pl.loop(jnp.maximum(turns * steps - STAGES, 0), turns * steps)
            def drain(step: Array) -> None:  # the other block must not signal one that has ended
                plgpu.barrier_wait(done.at[lax.rem(step, STAGES)])

        @pl.when(worker < WORKERS)
        def compute() -> None:
            plgpu.set_max_registers(232, action="increase")

            @pl.loop(0, turns)
            def compute_tile(turn: Array) -> None:
                def release(step: Any) -> None:
                    plgpu.barrier_arrive(done.at[lax.rem(turn * steps + step, STAGES)])

                def multiply(sums: Any) -> Array:
                    @pl.loop(0, steps)
                    def multiply_step(step: Array) -> None:
                        stage = lax.rem(turn * steps + step, STAGES)
                        plgpu.barrier_wait(ready.at[stage])
                        plgpu.wgmma(sums, x_tiles.at[stage, pl.ds(worker * ROWS, ROWS)], w_tiles.at[stage].T)
                        plgpu.wgmma_wait(1)
                        pl.when(step > 0)(lambda: release(step - 1))

                    return sums[...]

                sums = pl.run_scoped(multiply, plgpu.ACC((ROWS, 2 * OUT), jnp.float32))
                release(steps - 1)
                row, column = corner(turn)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                out_tiles[worker] = arrays.gated(gate, sums)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(
                    out_tiles.at[worker], out_ref.at[pl.ds(row + worker * ROWS, ROWS), pl.ds(column, OUT)]
                )

            plgpu.wait_smem_to_gmem(0)

    shapes = [(STAGES, ROWS * WORKERS, DEPTH), (STAGES, 2 * OUT, DEPTH), (WORKERS, ROWS, OUT)]
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((rows, out), jnp.bfloat16),
        scratch_types=[
            *(plgpu.SMEM(shape, jnp.bfloat16, transforms=arrays.SWIZZLED) for shape in shapes),
            plgpu.Barrier(num_arrivals=3, num_barriers=STAGES),
            plgpu.ClusterBarrier(collective_axes=("block",), num_arrivals=WORKERS, num_barriers=STAGES),
        ],
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(BLOCKS,),
        cluster_names=("block",),
        num_threads=WORKERS + 1,
        thread_name="worker",
        kernel_name="gated_matmul",
        compiler_params=arrays.compiler_params(unsafe_no_auto_barriers=True),
        interpret=interpret,
    )(x, w0, w1)
