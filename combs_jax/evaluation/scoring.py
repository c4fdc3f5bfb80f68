"""The log-likelihood of continuations."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from combs_jax.evaluation.inputs import Namer, Text, check_length, encode_pairs, listed
from combs_jax.evaluation.targets import passage_logprobs
from combs_jax.params import Params, resolve_spec
from combs_jax.text import Tokenizer


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely a continuation is after its context."""

    logprob: float  # the sum over its tokens, in nats
    token_logprobs: list[float]
    is_greedy: bool  # whether greedy decoding would give exactly these tokens


def score_named(
    params: Params, pairs: Sequence[Any], tokenizer: Tokenizer | None, name: Namer, progress: bool
) -> list[Score]:
    """`score`, with the caller's names for the pairs in errors."""
    passages = encode_pairs(params, pairs, tokenizer, name)
    for index, passage in enumerate(passages):
        check_length(params, passage.ids, name(index))
    results = passage_logprobs(params, passages, progress)
    return [Score(float(logprobs.sum(dtype=np.float64)), logprobs.tolist(), greedy) for logprobs, greedy in results]


def score(
    params: Params, pairs: Iterable[tuple[Text, Text]], *, tokenizer: Tokenizer | None = None, progress: bool = True
) -> list[Score]:
    """A `Score` for each `(context, continuation)` of strings or token ids, in order.

    Pass all pairs in one call: a prefix that several share is computed once. Strings get the tokenizer's BOS, and ids
    are used as given. An empty context conditions on BOS, else EOS.
    """
    resolve_spec(params)
    pairs = listed(pairs, "pairs", "[('The capital of France is', ' Paris')]")
    return score_named(params, pairs, tokenizer, "pair {}".format, progress)
