"""Measures over whole documents, read through a sliding window: perplexity, and the distance between two models."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from combs_jax.errors import CombsError, whole_number
from combs_jax.evaluation.inputs import Text, encode_texts, listed, start_id, starting_with
from combs_jax.evaluation.targets import Measure, Passage, measure_targets, target_logprobs
from combs_jax.kernels.softmax import pick_logprobs
from combs_jax.model.decoder import head
from combs_jax.params import Params, resolve_spec
from combs_jax.text import Tokenizer
from combs_jax.text.tokenizer import check_tokenizer

DEFAULT_WINDOW = 2048
PLANNED_AT_ONCE = 2**25  # tokens; overlapping windows can hold many times those of their documents


@dataclasses.dataclass(frozen=True)
class Perplexity:
    """How well a model predicts documents. Words and bytes are counted only where the documents are strings."""

    per_token: float
    per_word: float | None
    bits_per_byte: float | None
    logprob: float  # the sum over all tokens, in nats
    tokens: int
    words: int | None
    bytes: int | None
    window: int
    stride: int
    document_logprobs: list[float] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How far a model's predictions are from a reference's, on the same tokens."""

    kl_divergence: float  # KL(reference || other), the mean over tokens, in nats
    top1_agreement: float  # the share of tokens at which both have the same first choice
    reference: Perplexity
    other: Perplexity
    token_kl: Float[np.ndarray, " tokens"] = dataclasses.field(repr=False, compare=False)


def windows(ids: np.ndarray, window: int, stride: int) -> Iterator[Passage]:
    """Passages that predict each id after the first once, from at most `window` ids. All but the first are full."""
    done = 1
    while done < len(ids):
        end = min(done + (window if done == 1 else stride), len(ids))
        yield Passage(ids[max(end - window - 1, 0) : end], end - done)
        done = end


def _exp(value: float) -> float:
    return math.inf if value > 709 else math.exp(value)  # a text without spaces is one very long word


class _Corpus:
    """Checked documents, and the window through which models read them."""

    def __init__(
        self,
        models: Sequence[Params],
        documents: str | Iterable[Text],
        tokenizer: Tokenizer | None,
        window: int | None,
        stride: int | None,
    ) -> None:
        self.models, longest = models, min(params.info.context_length for params in models)
        self.window = whole_number("window", min(DEFAULT_WINDOW, longest) if window is None else window, 1, longest)
        self.stride = whole_number("stride", self.window if stride is None else stride, 1, self.window)
        self.texts = [documents] if isinstance(documents, str) else listed(documents, "documents", "['Some text']")
        check_tokenizer(tokenizer, models[0].spec.vocab_size)
        start = start_id(models[0], tokenizer)
        self.rows = [
            starting_with(start, ids) for ids in encode_texts(models[0], self.texts, tokenizer, "documents", False)
        ]
        if all(len(ids) < 2 for ids in self.rows):
            raise CombsError("the documents are empty: they hold no token to predict")

    def measure(self, measure: Measure, progress: bool) -> list[np.ndarray]:
        passages = [passage for ids in self.rows for passage in windows(ids, self.window, self.stride)]
        step = max(1, PLANNED_AT_ONCE // max(len(passage.ids) for passage in passages))
        groups = (passages[first : first + step] for first in range(0, len(passages), step))
        results = [measure_targets(measure, self.models, group, progress) for group in groups]
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def summary(self, logprobs: np.ndarray) -> Perplexity:
        ends = np.cumsum([max(len(ids) - 1, 0) for ids in self.rows])
        sums = [float(part.sum(dtype=np.float64)) for part in np.split(logprobs, ends[:-1])]
        total, words, size = math.fsum(sums), None, None
        if all(isinstance(text, str) for text in self.texts):
            words, size = sum(len(text.split()) for text in self.texts), sum(len(text.encode()) for text in self.texts)
        return Perplexity(
            per_token=_exp(-total / len(logprobs)),
            per_word=_exp(-total / words) if words else None,
            bits_per_byte=-total / size / math.log(2) if size else None,
            logprob=total,
            tokens=len(logprobs),
            words=words,
            bytes=size,
            window=self.window,
            stride=self.stride,
            document_logprobs=sums,
        )


def perplexity(
    params: Params,
    documents: str | Iterable[Text],
    *,
    tokenizer: Tokenizer | None = None,
    window: int | None = None,
    stride: int | None = None,
    progress: bool = True,
) -> Perplexity:
    """Perplexity over one string, or a list of strings or id lists, of any length.

    Each document starts from BOS, else EOS, and each of its tokens is predicted once, from at most `window` tokens
    (2,048 by default, or the model's context if that is less). The window advances by `stride`, by default its length.
    """
    resolve_spec(params)
    corpus = _Corpus([params], documents, tokenizer, window, stride)
    return corpus.summary(corpus.measure(target_logprobs, progress)[0])


def _differences(models: Sequence[Params], states: Sequence[Array], rows: Array, targets: Array) -> tuple[Array, ...]:
    reference, other = (head(params, params.spec, x) for params, x in zip(models, states, strict=True))
    p, q = jax.nn.log_softmax(reference), jax.nn.log_softmax(other)
    divergence = jnp.maximum((jnp.exp(p) * (p - q)).sum(-1), 0)  # rounding can take it just below zero
    agrees = reference.argmax(-1) == other.argmax(-1)
    logprobs = [pick_logprobs(logits, rows, targets)[0] for logits in (reference, other)]
    return divergence[rows], agrees[rows], *logprobs


def compare(
    reference: Params,
    other: Params,
    documents: str | Iterable[Text],
    *,
    tokenizer: Tokenizer | None = None,
    window: int | None = None,
    stride: int | None = None,
    progress: bool = True,
) -> Comparison:
    """KL divergence and top-1 agreement of two models with one vocabulary, on documents read as in `perplexity`."""
    sizes = [resolve_spec(params).vocab_size for params in (reference, other)]
    if sizes[0] != sizes[1]:
        raise CombsError(f"models to compare need one vocabulary, and these have {sizes[0]:,} and {sizes[1]:,} tokens")
    corpus = _Corpus([reference, other], documents, tokenizer, window, stride)
    divergence, agrees, first, second = corpus.measure(_differences, progress)
    mean = float(divergence.mean(dtype=np.float64))
    return Comparison(mean, float(agrees.mean()), corpus.summary(first), corpus.summary(second), divergence)
