"""Log-probabilities of chosen tokens, from a few rows of logits at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from combs_jax.kernels.softmax import Picks, pick_from_product, pick_logprobs
from combs_jax.model.decoder import head, head_weight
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


def head_logprobs(
    params: Params,
    spec: ArchSpec,
    states: Float[Array, "rows hidden"],
    rows: Int[Array, " n"],
    targets: Int[Array, " n"],
) -> Picks:
    """`pick_logprobs` of the head's logits."""
    bare = "head" not in spec.biases and spec.logit_scale == 1 and spec.logit_softcap is None
    fused = bare and pick_from_product(states.astype(params.dtype), head_weight(params, spec), rows, targets)
    return fused or pick_logprobs(head(params, spec, states), rows, targets)


def token_logprobs(
    params: Params, spec: ArchSpec, states: Float[Array, "n hidden"], targets: Int[Array, " n"]
) -> Picks:
    """Each target's log-probability after its final-normed state, and whether greedy decoding would choose it.

    `[n, vocab]` never exists whole, under grad either. A target outside the vocabulary gives NaN.
    """

    def chunk(states: Array, targets: Array) -> tuple[Array, Array]:
        return head_logprobs(params, spec, states, jnp.arange(len(targets)), targets)

    return in_chunks(chunk, head_rows(spec), states, targets)
