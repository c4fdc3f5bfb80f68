"""What a softmax needs to know of each row of logits, and the log-probabilities that follow."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from combs_jax.kernels.dispatch import has_kernels, on_cpu, when_differentiated, with_twin
from combs_jax.kernels.matmul import matmul

Summary = tuple[Float[Array, " rows"], Int[Array, " rows"], Float[Array, " rows"]]
Picks = tuple[Float[Array, " n"], Bool[Array, " n"]]

LOWEST = np.finfo(np.float32).min  # finite, so that two impossible tokens give no NaN
NAN_OUTSIDE: dict[str, Any] = {"mode": "fill", "fill_value": jnp.nan, "wrap_negative_indices": False}


def _in_two_passes(logits: Array) -> Summary:
    best = logits.argmax(-1).astype(jnp.int32)
    top = jnp.take_along_axis(lax.stop_gradient(logits), best[:, None], axis=1)
    return top[:, 0], best, jnp.exp(logits - top).sum(-1)


def merged(parts: tuple[Array, Array, Array], axis: int) -> Summary:
    """One summary from those of the parts of each row, which lie along `axis`."""

    def merge(a: Summary, b: Summary) -> Summary:
        a_wins, ratio = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1])), jnp.exp(-jnp.abs(a[0] - b[0]))
        total = jnp.where(a_wins, a[2] + b[2] * ratio, a[2] * ratio + b[2])
        return jnp.maximum(a[0], b[0]), jnp.where(a_wins, a[1], b[1]), total

    return lax.reduce(parts, (LOWEST, np.int32(0), np.float32(0)), merge, (axis,))


def _in_one_pass(logits: Array) -> Summary:
    indices = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
    return merged((jnp.maximum(logits, LOWEST), indices, jnp.ones_like(logits)), axis=1)


def summarize(logits: Float[Array, "rows vocab"]) -> Summary:
    """The top logit, its first index, and the sum of `exp(logit - top)`. An accelerator reads the logits once."""
    return _in_two_passes(logits) if on_cpu() else when_differentiated(_in_one_pass, _in_two_passes)(logits)


def _picks(summary: Summary, chosen: Array, rows: Array, targets: Array) -> Picks:
    top, best, total = summary
    return chosen - top[rows] - jnp.log(total)[rows], best[rows] == targets


def pick_logprobs(logits: Float[Array, "rows vocab"], rows: Int[Array, " n"], targets: Int[Array, " n"]) -> Picks:
    """The log-probability of each target in its row of logits, and whether it is that row's first choice."""
    return _picks(summarize(logits), logits.at[rows, targets].get(**NAN_OUTSIDE), rows, targets)


def pick_from_product(
    x: Float[Array, "rows width"], w: Any, rows: Int[Array, " n"], targets: Int[Array, " n"]
) -> Picks | None:
    """`pick_logprobs` of `x @ w.T`, where a kernel can do without those logits."""
    if not has_kernels():
        return None
    from combs_jax.kernels.hopper.head_summary import applies, head_summary

    def kernel(x: Array, w: Array, rows: Array, targets: Array) -> Picks:
        top, best, _ = summary = head_summary(x, w)
        chosen = (x[rows].astype(jnp.float32) * w.at[targets].get(**NAN_OUTSIDE).astype(jnp.float32)).sum(-1)
        # This sum rounds unlike the kernel's, which must not give a probability above 1.
        chosen = jnp.where(best[rows] == targets, top[rows], jnp.minimum(chosen, top[rows]))
        return _picks(summary, chosen, rows, targets)

    def twin(x: Array, w: Array, rows: Array, targets: Array) -> Picks:
        return pick_logprobs(matmul(x, w), rows, targets)

    return with_twin(kernel, twin)(x, w, rows, targets) if applies(x, w) else None
