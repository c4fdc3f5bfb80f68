"""Flash attention for a chunk of tokens: on filled caches, rings and pages, with windows, softcaps and trees.

A block serves 128 queries of one head. One warpgroup copies the pages that those queries can see, as listed
beforehand, and two others multiply.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from combs_jax.cache.store import PAGE, Span, Store, round_up
from combs_jax.kernels.attention import MASKED, Scoring
from combs_jax.kernels.hopper.arrays import TILE, across
from combs_jax.kernels.hopper.threads import LOG2_E

ROWS, WORKERS, STAGES = 64, 2, 2  # queries of a warpgroup; warpgroups that multiply; key blocks in flight
QUERIES = ROWS * WORKERS
BY_ROW, BY_COLUMN = TILE.reduce(1), TILE.reduce(0)


def _itinerary(
    store: Store, span: Span, length: int, keys: int, window: int | None
) -> tuple[Int[Array, "batch blocks"], Int[Array, "batch blocks steps"], Int[Array, "batch blocks steps pages"]]:
    """For each block of queries: how many key blocks it sees, their first slots, and their pages for KV head 0."""
    batch, offsets, end = span.start.shape[0], jnp.arange(0, length, QUERIES)[None], (span.start + span.count)[:, None]
    oldest = span.start[:, None] + offsets
    lowest = jnp.zeros_like(oldest) if window is None or span.tree is not None else jnp.maximum(oldest - window + 1, 0)
    steps = pl.cdiv(store.capacity(span), keys) + (store.layout == "ring")
    slots = (lowest[..., None] // keys + jnp.arange(steps)[None, None]) * keys
    seen = (slots < jnp.minimum(oldest + QUERIES, end)[..., None]) & (oldest < end)[..., None]
    if span.tree is not None:
        until = jnp.pad(span.tree.until, ((0, 0), (0, steps * keys - span.tree.until.shape[1])))
        seen &= until.reshape(batch, 1, steps, keys).max(-1) > oldest[..., None]
        slots = jnp.take_along_axis(slots, jnp.argsort(~seen, axis=-1, stable=True), axis=-1)
    starts = (slots[..., None] + jnp.arange(0, keys, PAGE)[None, None, None]).reshape(batch, -1)
    units, places = store.locate(span, jnp.minimum(starts, jnp.maximum(end - 1, 0)))
    pages = units * (store.data.shape[1] * 2 * store.size // PAGE) + places // PAGE
    return seen.sum(-1, dtype=jnp.int32), slots.astype(jnp.int32), pages.reshape(*slots.shape, -1).astype(jnp.int32)


@functools.partial(jax.jit, static_argnames=("scoring", "interpret"))
def chunk_attention(q: Array, store: Store, span: Span, *, scoring: Scoring, interpret: Any = None) -> Array:
    """As `attend`, for bfloat16 and a store of whole pages."""
    (batch, real_length, heads, dim), (scale, cap, window) = q.shape, scoring
    length, keys = round_up(real_length, QUERIES), 2 * PAGE if dim <= 128 else PAGE
    group, head_pages, tile = heads // store.data.shape[1], store.size // PAGE, (ROWS, keys)
    counts, slots, pages = _itinerary(store, span, length, keys, window)
    tree: tuple[Array, ...] = ()
    if span.tree is not None:
        until, depths = (
            jnp.pad(x, ((0, 0), (0, slots.shape[-1] * keys - x.shape[1])))
            for x in (span.tree.until, span.tree.positions)
        )
        tree = (until, depths, jnp.take_along_axis(depths, span.slots(length), axis=1, mode="clip"))

    def kernel(q_ref: Any, data: Any, start: Any, counts: Any, slots: Any, pages: Any, *rest: Any) -> None:
        *tree, out_ref, q_tiles, k_tiles, v_tiles, q_ready, k_ready, v_ready, k_done, v_done = rest
        row, head, worker = lax.axis_index("row"), lax.axis_index("head"), lax.axis_index("worker")
        block = length // QUERIES - 1 - lax.axis_index("block")  # the longest first
        count = counts[row, block]

        @pl.when(worker == WORKERS)
        def copy() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, count)
            def copy_step(step: Array) -> None:
                stage = lax.rem(step, STAGES)
                for part, (tiles, ready, done) in enumerate([(k_tiles, k_ready, k_done), (v_tiles, v_ready, v_done)]):
                    pl.when(step >= STAGES)(functools.partial(plgpu.barrier_wait, done.at[stage]))
                    for index in range(keys // PAGE):
                        page = pages[row, block, step, index] + (lax.div(head, group) * 2 + part) * head_pages
                        plgpu.copy_gmem_to_smem(
                            data.at[page], tiles.at[stage, pl.ds(index * PAGE, PAGE)], ready.at[stage]
                        )

            @pl.loop(jnp.maximum(count - STAGES, 0), count)
            def drain(step: Array) -> None:
                plgpu.barrier_wait(k_done.at[lax.rem(step, STAGES)])
                plgpu.barrier_wait(v_done.at[lax.rem(step, STAGES)])

        @pl.when(worker < WORKERS)
        def compute() -> None:
            plgpu.set_max_registers(232, action="increase")
            first, q_tile = block * QUERIES + worker * ROWS, q_tiles.at[worker]
            plgpu.copy_gmem_to_smem(q_ref.at[row, pl.ds(first, ROWS), head], q_tile, q_ready.at[worker])
            oldest = start[row] + first
            if tree and window is not None:
                reach = plgpu.load(tree[2].at[row, pl.ds(first, ROWS)], layout=BY_ROW, optimized=False) - window
            plgpu.barrier_wait(q_ready.at[worker])

            def mask(scores: Array, slot: Array) -> Array:
                query, key = (plgpu.broadcasted_iota(jnp.int32, tile, axis, layout=TILE) for axis in (0, 1))
                seen = key - query <= oldest - slot
                if tree:

                    def of_keys(ref: Any) -> Array:
                        return across(
                            plgpu.load(ref.at[row, pl.ds(slot, keys)], layout=BY_COLUMN, optimized=False), tile, 1
                        )

                    seen &= query + oldest < of_keys(tree[0])
                    if window is not None:
                        seen &= of_keys(tree[1]) > across(reach, tile, 0)
                elif window is not None:
                    seen &= key - query > oldest - slot - window
                return jnp.where(seen, scores, MASKED)

            def one_block(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                (top, total, out), stage, slot = state, lax.rem(step, STAGES), slots[row, block, step]

                def raw_scores(sums: Any) -> Array:
                    plgpu.barrier_wait(k_ready.at[stage])
                    plgpu.wgmma(sums, q_tile, k_tiles.at[stage].T)
                    return sums[...]

                scores = pl.run_scoped(raw_scores, plgpu.ACC(tile, jnp.float32))
                plgpu.barrier_arrive(k_done.at[stage])
                if cap is not None:
                    scores = 1 - 2 / (jnp.exp2(jnp.minimum(scores * (2 * LOG2_E * scale / cap), 100.0)) + 1)
                if tree:
                    scores = mask(scores, slot)
                else:
                    edge = slot + keys - 1 > oldest
                    edge |= window is not None and slot <= oldest + ROWS - 1 - window
                    scores = lax.cond(edge, lambda: mask(scores, slot), lambda: scores)
                gain = LOG2_E * (scale if cap is None else cap)
                new_top = jnp.maximum(top, scores.max(axis=1))
                weights = jnp.exp2(scores * gain - across(new_top * gain, tile, 0))
                decay = jnp.exp2((top - new_top) * gain)
                total, narrow = total * decay + weights.sum(axis=1), weights.astype(jnp.bfloat16)

                def add_values(sums: Any) -> None:
                    plgpu.barrier_wait(v_ready.at[stage])
                    plgpu.wgmma(sums, narrow, v_tiles.at[stage])

                out = pl.run_state(add_values)(plgpu.ACC.init(out * across(decay, (ROWS, dim), 0)))
                plgpu.barrier_arrive(v_done.at[stage])
                return new_top, total, out

            top, total = (plgpu.layout_cast(jnp.full(ROWS, value, jnp.float32), BY_ROW) for value in (MASKED / 2, 0))
            state = (top, total, plgpu.layout_cast(jnp.zeros((ROWS, dim), jnp.float32), TILE))
            _, total, out = lax.fori_loop(0, count, one_block, state)
            q_tile[...] = (out * across(1 / jnp.maximum(total, 1e-30), (ROWS, dim), 0)).astype(jnp.bfloat16)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(q_tile, out_ref.at[row, pl.ds(first, ROWS), head])
            plgpu.wait_smem_to_gmem(0)

    swizzle = 128 if dim % 64 == 0 else 64
    transforms = (plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle))
    shapes = [(WORKERS, ROWS, dim), (STAGES, keys, dim), (STAGES, keys, dim)]
    barriers = [(1, WORKERS), *[(keys // PAGE, STAGES)] * 2, *[(WORKERS, STAGES)] * 2]
    padded = jnp.pad(q, ((0, 0), (0, length - real_length), (0, 0), (0, 0)))
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(padded.shape, q.dtype),
        scratch_types=[
            *(plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms) for shape in shapes),
            *(plgpu.Barrier(num_arrivals=arrivals, num_barriers=count) for arrivals, count in barriers),
        ],
        grid=(batch, length // QUERIES, heads),
        grid_names=("row", "block", "head"),
        num_threads=WORKERS + 1,
        thread_name="worker",
        kernel_name="chunk_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )(padded, store.data.reshape(-1, PAGE, dim), span.start, counts, slots, pages, *tree)[:, :real_length]
