"""What a softmax needs to know of each row of logits."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from combs_jax.kernels.dispatch import on_cpu, when_differentiated

Summary = tuple[Float[Array, " rows"], Int[Array, " rows"], Float[Array, " rows"]]


def _in_two_passes(logits: Array) -> Summary:
    best = logits.argmax(-1).astype(jnp.int32)
    top = jnp.take_along_axis(lax.stop_gradient(logits), best[:, None], axis=1)
    return top[:, 0], best, jnp.exp(logits - top).sum(-1)


def _in_one_pass(logits: Array) -> Summary:
    def merge(a: Summary, b: Summary) -> Summary:
        a_wins, ratio = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1])), jnp.exp(-jnp.abs(a[0] - b[0]))
        total = jnp.where(a_wins, a[2] + b[2] * ratio, a[2] * ratio + b[2])
        return jnp.maximum(a[0], b[0]), jnp.where(a_wins, a[1], b[1]), total

    lowest = np.finfo(np.float32).min  # finite, so that two impossible tokens give no NaN
    each = jnp.maximum(logits, lowest), lax.broadcasted_iota(jnp.int32, logits.shape, 1), jnp.ones_like(logits)
    return lax.reduce(each, (lowest, np.int32(0), np.float32(0)), merge, (1,))


def summarize(logits: Float[Array, "rows vocab"]) -> Summary:
    """The top logit, its first index, and the sum of `exp(logit - top)`. An accelerator reads the logits once."""
    return _in_two_passes(logits) if on_cpu() else when_differentiated(_in_one_pass, _in_two_passes)(logits)
