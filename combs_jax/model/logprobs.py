"""Log-probabilities of chosen tokens, from a few rows of logits at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from combs_jax.kernels.softmax import summarize
from combs_jax.model.decoder import head
from combs_jax.params import Params
from combs_jax.spec import ArchSpec


def head_rows(spec: ArchSpec) -> int:
    """The rows of logits that exist at once: about half a gigabyte, and enough to keep tensor cores busy."""
    return 1024 if spec.vocab_size <= 2**17 else 512


def in_chunks(function: Callable[..., Any], most: int, *arrays: Array) -> Any:
    """`function` of at most `most` rows of `arrays` at a time, joined. Under grad, each chunk is computed again."""
    count = arrays[0].shape[0]
    if count <= most:
        return function(*arrays)
    chunks = -(-count // most)
    size = min(most, -(-count // (8 * chunks)) * 8)  # even chunks, so that the last is not mostly padding

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, chunks * size - count)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(chunks, size, *array.shape[1:])

    results = lax.map(jax.checkpoint(lambda parts: function(*parts), prevent_cse=False), tuple(map(split, arrays)))
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:])[:count], results)


def pick_logprobs(
    logits: Float[Array, "rows vocab"], rows: Int[Array, " n"], targets: Int[Array, " n"]
) -> tuple[Float[Array, " n"], Bool[Array, " n"]]:
    """The log-probability of each target in its row of logits, and whether it is that row's first choice."""
    top, best, total = summarize(logits)
    chosen = logits.at[rows, targets].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    return chosen - top[rows] - jnp.log(total)[rows], best[rows] == targets


def token_logprobs(
    params: Params, spec: ArchSpec, states: Float[Array, "n hidden"], targets: Int[Array, " n"]
) -> tuple[Float[Array, " n"], Bool[Array, " n"]]:
    """Each target's log-probability after its final-normed state, and whether greedy decoding would choose it.

    `[n, vocab]` never exists whole, under grad either. A target outside the vocabulary gives NaN.
    """

    def chunk(states: Array, targets: Array) -> tuple[Array, Array]:
        return pick_logprobs(head(params, spec, states), jnp.arange(len(targets)), targets)

    return in_chunks(chunk, head_rows(spec), states, targets)
