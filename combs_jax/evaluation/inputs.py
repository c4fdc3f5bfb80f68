"""From the strings and id lists that users pass to checked token ids."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from combs_jax.errors import CombsError
from combs_jax.evaluation.targets import Passage
from combs_jax.model.inputs import check_ids, token_array
from combs_jax.params import Params
from combs_jax.text import Tokenizer
from combs_jax.text.tokenizer import check_tokenizer

Text: TypeAlias = Any  # a string, or token ids as a list or an array
Namer: TypeAlias = Callable[[int], str]  # what an error calls the item at an index

ENCODED_AT_ONCE = 2048  # texts: enough for every core, while their ids as Python lists stay small


def listed(items: Any, name: str, example: str) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise CombsError(f"{name} must be a list such as {example}, not a {type(items).__name__}")
    return list(items)


def start_id(params: Params, tokenizer: Tokenizer | None) -> int | None:
    """What a text with no context is conditioned on: BOS, else EOS."""
    own = (tokenizer.bos_id, tokenizer.eos_id) if tokenizer else ()
    return next((token for token in (*own, params.info.bos_id, *params.info.eos_ids) if token is not None), None)


def encode_strings(
    params: Params, tokenizer: Tokenizer | None, texts: Iterable[Text], special: bool = False
) -> dict[str, np.ndarray]:
    """The ids of each distinct string among `texts`."""
    strings = list(dict.fromkeys(text for text in texts if isinstance(text, str)))
    check_tokenizer(tokenizer, params.spec.vocab_size)
    if tokenizer is None:
        if any(strings):
            raise CombsError("strings need a tokenizer: pass tokenizer=combs_jax.load_tokenizer(...), or token ids")
        return {"": np.zeros(0, np.int32)}
    batches = (strings[first : first + ENCODED_AT_ONCE] for first in range(0, len(strings), ENCODED_AT_ONCE))
    rows = (np.array(ids, np.int32) for batch in batches for ids in tokenizer.encode_batch(batch, special))
    return dict(zip(strings, rows, strict=True))


def starting_with(token: int | None, ids: np.ndarray) -> np.ndarray:
    """`ids` after `token`, unless they start with it already."""
    return ids if token is None or (len(ids) and ids[0] == token) else np.concatenate([[np.int32(token)], ids])


def with_bos(tokenizer: Tokenizer | None, ids: np.ndarray) -> np.ndarray:
    return starting_with(tokenizer.bos_id, ids) if tokenizer and tokenizer.adds_bos else ids


def _ids(text: Text, encoded: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    return encoded[text] if isinstance(text, str) else np.asarray(token_array(text, ("seq",), name))


def encode_texts(
    params: Params, texts: Sequence[Text], tokenizer: Tokenizer | None, name: str, special: bool
) -> list[np.ndarray]:
    """The checked ids of each text. `special` gives strings the tokenizer's special tokens."""
    encoded, rows = encode_strings(params, tokenizer, texts, special), []
    for index, text in enumerate(texts):
        rows.append(_ids(text, encoded, f"{name}[{index}]"))
        check_ids(rows[-1], params.spec, f"{name}[{index}]")
    return rows


def check_length(params: Params, ids: np.ndarray, name: str) -> None:
    if len(ids) > params.info.context_length:
        raise CombsError(
            f"{name} has {len(ids):,} tokens, and this model's context holds {params.info.context_length:,}; shorten it"
        )


def _pieces(pair: Any, name: str) -> tuple[Text, Text, bool]:
    """The two texts to encode, and whether the second repeats the first, so that no token is cut at the seam."""
    if isinstance(pair, str | bytes | Mapping) or not hasattr(pair, "__len__") or len(pair) != 2:
        raise CombsError(f"{name} must be (context, continuation), each a string or a list of token ids")
    context, continuation = pair
    if isinstance(context, str) and isinstance(continuation, str) and continuation:
        return context.rstrip(), context + continuation, True
    return context, continuation, False


def encode_pairs(params: Params, pairs: Sequence[Any], tokenizer: Tokenizer | None, name: Namer) -> list[Passage]:
    """Each (context, continuation) as checked ids.

    Two strings are split as lm-eval splits them: the context's trailing whitespace belongs to the continuation, whose
    tokens are those of the whole text past the context's count.
    """
    pieces = [_pieces(pair, name(index)) for index, pair in enumerate(pairs)]
    encoded = encode_strings(params, tokenizer, (text for *texts, _ in pieces for text in texts))
    start, passages = start_id(params, tokenizer), []
    contexts: dict[int, np.ndarray] = {}  # choices often share one list, and converting it is most of the work here
    for index, (first, second, joined) in enumerate(pieces):
        label = name(index)
        if (context := contexts.get(id(first))) is None:
            context = contexts[id(first)] = _ids(first, encoded, f"the context of {label}")
        continuation = _ids(second, encoded, f"the continuation of {label}")[len(context) if joined else 0 :]
        if joined and not len(continuation):
            raise CombsError(
                f"the continuation of {label} has no token of its own: it merges into the context's last one. Split "
                "the text before a space, or pass token ids"
            )
        if not len(context):
            if start is None:
                raise CombsError(f"{label} has an empty context, and this model has no BOS or EOS to stand in for it")
            spelled_out = isinstance(second, str) and len(continuation) > 0 and continuation[0] == start
            context, continuation = np.array([start], np.int32), continuation[int(spelled_out) :]
        elif isinstance(first, str):
            context = with_bos(tokenizer, context)
        passages.append(Passage(np.concatenate([context, continuation]), len(continuation)))
        check_ids(passages[-1].ids, params.spec, f"{label}, position ")
    return passages
