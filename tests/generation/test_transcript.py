"""Text comes in whole characters and ends at a stop string, however the tokens arrive."""

import numpy as np
import pytest

from combs_jax.generation.requests import Request
from combs_jax.generation.transcript import Reading, Transcript
from tests.generation.support import byte_tokenizer

TEXT = " a naïve 日本語  a 🙂🙂 ab<end>\n\nrest"


def pieces(tokenizer, tokens, sizes, stop=(), stop_ids=(), streaming=True, prompt="é a"):
    ids = np.int32(tokenizer.encode(prompt))
    request = Request(0, 0, ids, len(ids), len(ids) + len(tokens), np.zeros(2), frozenset())
    transcript, found = Transcript(request, Reading(tokenizer, stop, stop_ids, True, streaming)), []
    while not (found and found[-1].finish_reason):
        size = next(sizes)
        found += filter(None, [transcript.extend(tokens[:size], [float(token) for token in tokens[:size]])])
        tokens = tokens[size:]
    return found


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("stop", [(), ("<end>",), ("\n\n", "🙂 ", "never"), ("日本語!", " ab<"), ("rest!",), (" a n",)])
def test_any_chunking_gives_the_same_text_and_tokens(fallback, stop):
    tokenizer, rng = byte_tokenizer(fallback), np.random.default_rng(0)
    tokens = tokenizer.encode(TEXT)
    place, hit = min(((TEXT.find(one), one) for one in stop if one in TEXT), default=(len(TEXT), ""))
    for most in (1, 2, 3, 5, 9, 99):
        for streaming in (True, False):
            found = pieces(tokenizer, tokens, iter(rng.integers(1, most + 1, 99)), stop, streaming=streaming)
            assert "".join(piece.text for piece in found) == TEXT[:place]
            assert found[-1].finish_reason == ("stop" if hit else "length")
            kept = [token for piece in found for token in piece.tokens]
            assert kept == tokens[: len(kept)] == [value for piece in found for value in piece.logprobs]
            assert len(kept) - len(tokenizer.encode(TEXT[:place] + hit)) == 0


@pytest.mark.parametrize("fallback", [False, True])
def test_a_character_comes_as_soon_as_it_is_whole_and_half_of_one_never(fallback):
    tokenizer = byte_tokenizer(fallback)
    tokens = tokenizer.encode("日本語")[:-1]
    assert [piece.text for piece in pieces(tokenizer, tokens, iter([1] * 9))] == ["", "", "日", "", "", "本", "", ""]
    assert pieces(tokenizer, tokens, iter([8]))[0].text == "日本"


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("prompt", ["日本", "🙂🙂", "é日", "a"])
def test_the_text_joins_any_prompt(fallback, prompt):
    tokenizer = byte_tokenizer(fallback)
    for text in ("語 a", " a"):
        assert pieces(tokenizer, tokenizer.encode(text), iter([9]), prompt=prompt)[0].text == text


def test_a_stop_id_is_among_the_tokens_and_not_in_the_text():
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("ab!")
    (result,) = pieces(tokenizer, tokens, iter([3]), stop_ids=tokens[-1:])
    assert (result.tokens, result.text, result.finish_reason) == (tokens, "ab", "stop")


def test_stray_bytes_do_not_hold_text_back():
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("é")[1:] * 9 + tokenizer.encode("ok, go")
    found = pieces(tokenizer, tokens, iter([1] * 99), stop=[","])
    assert "".join(piece.text for piece in found) == "\ufffd" * 9 + "ok"
