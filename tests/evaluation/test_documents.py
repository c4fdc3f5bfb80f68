import math

import numpy as np
import pytest

import combs_jax as cj
from combs_jax.evaluation import documents
from tests.evaluation.support import alone, expected, tiny_model, tiny_tokenizer
from tests.support import kl_divergence, random_tokens, tiny_params


@pytest.mark.parametrize("stride", [1, 7, 16])
def test_each_token_is_predicted_once_from_its_window(stride, monkeypatch):
    monkeypatch.setattr(documents, "PLANNED_AT_ONCE", 300)
    params, rows = tiny_model(), [(3 + random_tokens(length, 94, length)).tolist() for length in (50, 0, 3, 16, 17)]
    sums = []
    for row in rows:
        ids, total = [1, *row], 0.0
        for target in range(1, len(ids)):
            last = min(16 + max(0, math.ceil((target - 16) / stride)) * stride, len(row))
            total += expected(params, ids[max(0, last - 16) : target], [ids[target]])[0][0]
        sums.append(total)
    result = cj.perplexity(params, rows, window=16, stride=stride)
    np.testing.assert_allclose(result.document_logprobs, sums, rtol=1e-5)
    assert (result.tokens, result.per_word, result.bits_per_byte) == (86, None, None)
    assert result.per_token == pytest.approx(math.exp(-sum(sums) / 86), rel=1e-4)


def test_words_and_bytes():
    params, tokenizer, text = tiny_model(), tiny_tokenizer(), " the café\nis open "
    result, (whole,) = (
        cj.perplexity(params, text, tokenizer=tokenizer),
        cj.score(params, [("", text)], tokenizer=tokenizer),
    )
    assert (result.tokens, result.words, result.bytes, result.window) == (17, 4, 19, 2048)
    assert result.per_word == pytest.approx(math.exp(-whole.logprob / 4))
    assert result.bits_per_byte == pytest.approx(-whole.logprob / 19 / math.log(2))
    assert cj.perplexity(params, "x" * 900, tokenizer=tokenizer).per_word == math.inf


def test_compare():
    reference, other, ids = tiny_model(), tiny_model(seed=1), [1, *random_tokens(120)]
    result = cj.compare(reference, other, [ids])
    p, q = (alone(cj.forward, params, ids[:-1]) for params in (reference, other))
    assert result.kl_divergence == pytest.approx(kl_divergence(p, q), rel=1e-4)
    assert result.top1_agreement == (p.argmax(-1) == q.argmax(-1)).mean()
    assert result.reference.logprob == pytest.approx(cj.perplexity(reference, [ids]).logprob)
    assert result.other.logprob == pytest.approx(cj.perplexity(other, [ids]).logprob)
    same = cj.compare(reference, reference, [ids])
    assert same.kl_divergence < 1e-6 and same.top1_agreement == 1


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([], {}, "empty"),
        ("", {}, "empty"),
        ([4, 5], {}, r"documents\[0\] must have the shape"),
        ([[4], [4, 200]], {}, r"token id 200 at documents\[1\]"),
        ([[4]], {"window": 2049}, "window must be a whole number from 1 to 2,048"),
        ([[4]], {"window": 8, "stride": 9}, "stride must be a whole number from 1 to 8"),
    ],
)
def test_bad_input(texts, options, message):
    with pytest.raises(cj.CombsError, match=message):
        cj.perplexity(tiny_model(), texts, **options)


def test_compared_models_need_one_vocabulary():
    with pytest.raises(cj.CombsError, match="97 and 98 tokens"):
        cj.compare(tiny_model(), tiny_params(vocab_size=98), [[4, 5]])
