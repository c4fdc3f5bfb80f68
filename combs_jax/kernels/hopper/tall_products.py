"""The pipeline of a product with many rows, for kernels that finish its sums before they go through memory.

Each block stays on its multiprocessor and works through tiles of the result. One warpgroup copies and two multiply.
The two blocks of a cluster take neighbouring rows, and share each copy of the weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from combs_jax.kernels.hopper import arrays
from combs_jax.kernels.hopper.threads import MULTIPROCESSORS

ROWS, WORKERS, BLOCKS = 64, 2, 2  # of a warpgroup; warpgroups that multiply; blocks in a cluster
COLUMNS, DEPTH, STAGES = 256, 64, 4  # of a tile, over all weights; the width that a step takes; steps in flight
TALL = ROWS * WORKERS * BLOCKS
BAND = 8  # row tiles that are worked through together, and so stay in the L2 cache


def fits(x: Array) -> bool:
    return x.shape[0] % TALL == 0 and x.shape[1] % DEPTH == 0


def tall_products(
    x: Float[Array, "rows width"],
    weights: Sequence[Float[Array, "out width"]],
    finish: Callable[..., None],
    result: jax.ShapeDtypeStruct,
    own_scratch: Sequence[tuple[int, ...]],
    name: str,
    interpret: Any,
) -> Array:
    """Each warpgroup calls `finish(sums, rows, tile, result, *own_scratch)` for each of its tiles.

    `sums` is float32 `[ROWS, COLUMNS]`, with the weights side by side. `tile` counts along the weights' rows.
    """
    (rows, width), out, columns = x.shape, len(weights[0]), COLUMNS // len(weights)
    steps, across = width // DEPTH, pl.cdiv(out, columns)
    band, tiles = max(size for size in range(1, BAND + 1) if rows // TALL % size == 0), rows // TALL * across
    clusters = min(MULTIPROCESSORS // BLOCKS, tiles)

    def kernel(x_ref: Any, *refs: Any) -> None:
        w_refs, (out_ref, ready, done, x_tiles, w_tiles, *scratch) = refs[: len(weights)], refs[len(weights) :]
        cluster, worker = lax.axis_index("cluster"), lax.axis_index("worker")
        turns = lax.div(tiles - cluster + clusters - 1, clusters)

        def corner(turn: Array) -> tuple[Array, Array]:
            tile = turn * clusters + cluster
            row = lax.div(tile, band * across) * band + lax.rem(tile, band)
            return row * TALL + lax.axis_index("block") * (ROWS * WORKERS), lax.rem(lax.div(tile, band), across)

        @pl.when(worker == WORKERS)
        def copy() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, turns)
            def copy_tile(turn: Array) -> None:
                row, tile = corner(turn)
                own = pl.ds(pl.multiple_of(arrays.first_column(tile, out, columns), 8), columns)

                @pl.loop(0, steps)
                def copy_step(step: Array) -> None:
                    stage, part = lax.rem(turn * steps + step, STAGES), pl.ds(step * DEPTH, DEPTH)
                    pl.when(turn * steps + step >= STAGES)(lambda: plgpu.barrier_wait(done.at[stage]))
                    plgpu.copy_gmem_to_smem(
                        x_ref.at[pl.ds(row, ROWS * WORKERS), part], x_tiles.at[stage], ready.at[stage]
                    )
                    for index, ref in enumerate(w_refs):
                        target = w_tiles.at[stage, pl.ds(index * columns, columns)]
                        plgpu.copy_gmem_to_smem(ref.at[own, part], target, ready.at[stage], collective_axes="block")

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

                sums = pl.run_scoped(multiply, plgpu.ACC((ROWS, COLUMNS), jnp.float32))
                release(steps - 1)
                row, tile = corner(turn)
                finish(sums, pl.ds(row + worker * ROWS, ROWS), tile, out_ref, *(ref.at[worker] for ref in scratch))

            plgpu.wait_smem_to_gmem(0)

    shapes = [(STAGES, ROWS * WORKERS, DEPTH), (STAGES, COLUMNS, DEPTH), *((WORKERS, *shape) for shape in own_scratch)]
    return plgpu.kernel(
        kernel,
        out_type=result,
        scratch_types=[
            plgpu.Barrier(num_arrivals=1 + len(weights), num_barriers=STAGES),
            plgpu.ClusterBarrier(collective_axes=("block",), num_arrivals=WORKERS, num_barriers=STAGES),
            *(plgpu.SMEM(shape, jnp.bfloat16, transforms=arrays.SWIZZLED) for shape in shapes),
        ],
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(BLOCKS,),
        cluster_names=("block",),
        num_threads=WORKERS + 1,
        thread_name="worker",
        kernel_name=name,
        compiler_params=arrays.compiler_params(unsafe_no_auto_barriers=True),
        interpret=interpret,
    )(x, *weights)
