"""One vector for each text, pooled from its hidden states."""

from collections.abc import Iterable, Iterator
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from combs_jax.errors import CombsError
from combs_jax.evaluation.inputs import Text, check_length, encode_texts, listed
from combs_jax.evaluation.packs import Plan, filled, plan_packs
from combs_jax.evaluation.streaming import cut, fetched, items_by_pack, stream_states
from combs_jax.kernels.matmul import contract
from combs_jax.params import Params, resolve_spec
from combs_jax.sharding.programs import program
from combs_jax.text import Tokenizer

POOLED_AT_ONCE = 128  # texts


@program()
def _sum_states(
    states: Float[Array, "tokens hidden"], places: Int[Array, " n"], owners: Int[Array, " n"]
) -> Float[Array, "texts hidden"]:
    """Owners count from 1; 0 is padding. A product adds in a fixed order, where a GPU's scatter would not."""
    belongs = owners[None] == jnp.arange(1, POOLED_AT_ONCE + 1)[:, None]
    return contract("tn,nh->th", belongs.astype(states.dtype), jnp.where(owners[:, None] > 0, states[places], 0))


def _queue_sums(params: Params, plan: Plan, owners: np.ndarray, progress: bool) -> Iterator[tuple[np.ndarray, Array]]:
    packs = items_by_pack(plan, np.argsort(plan.places // plan.size, kind="stable"))
    for (states,), items in zip(stream_states([params], plan, progress), packs, strict=True):
        for run, texts, ranks in cut(owners[items], POOLED_AT_ONCE, plan.size):
            places = filled(plan.places[items[run]] % plan.size, plan.size)
            yield texts, _sum_states(states, places, filled(ranks + 1, plan.size))


def sentence_embeddings(
    params: Params,
    texts: Iterable[Text],
    *,
    tokenizer: Tokenizer | None = None,
    pooling: Literal["mean", "last"] = "mean",
    normalize: bool = False,
    progress: bool = True,
) -> Float[np.ndarray, "texts hidden"]:
    """For each string or id list, the mean of its `hidden_states`, or its last token's. The model needs no head.

    Strings get the tokenizer's special tokens. `normalize` scales each vector to length 1.
    """
    spec = resolve_spec(params)
    if pooling not in ("mean", "last"):
        raise CombsError(f"pooling must be 'mean' or 'last', not {pooling!r}")
    rows = encode_texts(params, listed(texts, "texts", "['Some text']"), tokenizer, "texts", True)
    for index, ids in enumerate(rows):
        if not len(ids):
            raise CombsError(f"texts[{index}] is empty, so it has no states to pool")
        check_length(params, ids, f"texts[{index}]")
    vectors = np.zeros((len(rows), spec.hidden_size), np.float32)
    if not rows:
        return vectors
    counts = [len(ids) if pooling == "mean" else 1 for ids in rows]
    plan, owners = plan_packs([params], rows, counts), np.repeat(np.arange(len(rows)), counts)
    for indices, sums in fetched(_queue_sums(params, plan, owners, progress)):
        vectors[indices] += sums[: len(indices)]
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1), 1e-12)[:, None] if normalize else np.array(counts)[:, None]
    return vectors
