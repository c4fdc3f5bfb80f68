"""`gate(x @ w0.T) * (x @ w1.T)` for many rows, so that the two products never go through memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from combs_jax.kernels.hopper import arrays
from combs_jax.kernels.hopper.products import is_bfloat16, is_plain_gate
from combs_jax.kernels.hopper.tall_products import COLUMNS, ROWS, fits, tall_products
from combs_jax.kernels.matmul import Fused, Operands

OUT = COLUMNS // 2
FEWEST_ROWS = 4096  # with fewer, the library's products are as fast


def applies(operands: Operands, fused: Fused) -> bool:
    plain = is_bfloat16(operands) and is_plain_gate(operands, fused)
    return plain and len(operands.x) >= FEWEST_ROWS and fits(operands.x) and operands.weights[0].shape[0] % OUT == 0


@functools.partial(jax.jit, static_argnames=("gate", "interpret"))
def gated_matmul(
    x: Float[Array, "rows width"], w0: Array, w1: Array, *, gate: str, interpret: Any = None
) -> Float[Array, "rows out"]:
    def finish(sums: Array, rows: Any, tile: Array, out_ref: Any, staged: Any) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staged[...] = arrays.gated(gate, sums)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, out_ref.at[rows, pl.ds(tile * OUT, OUT)])

    result = jax.ShapeDtypeStruct((len(x), len(w0)), jnp.bfloat16)
    return tall_products(x, (w0, w1), finish, result, [(ROWS, OUT)], "gated_matmul", interpret)
