import numpy as np
import pytest

import combs_jax as cj
from tests.evaluation.support import alone, few_shot_pairs, tiny_model, tiny_tokenizer
from tests.support import random_tokens, tiny_params


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_vectors_are_pooled_hidden_states(pooling):
    params = tiny_model()
    rows = [a + b for a, b in few_shot_pairs()] + [random_tokens(1000)] + list(random_tokens((150, 2)))
    states = [alone(cj.hidden_states, params, ids) for ids in rows]
    want = np.stack([x.mean(0) if pooling == "mean" else x[-1] for x in states])
    np.testing.assert_allclose(cj.sentence_embeddings(params, rows, pooling=pooling), want, atol=1e-4)
    unit = cj.sentence_embeddings(params, rows, pooling=pooling, normalize=True)
    np.testing.assert_allclose(unit, want / np.linalg.norm(want, axis=1, keepdims=True), atol=1e-4)


def test_strings_get_the_special_tokens_and_no_head_is_needed():
    params = tiny_params((None,), head="absent")
    got = cj.sentence_embeddings(params, ["ab"], tokenizer=tiny_tokenizer("<s> $A </s>"), pooling="last")
    np.testing.assert_array_equal(got, cj.sentence_embeddings(params, [[1, 3, 4, 2]], pooling="last"))
    assert cj.sentence_embeddings(params, []).shape == (0, 32)


@pytest.mark.parametrize(
    ("texts", "pooling", "message"),
    [
        ("ab", "mean", "texts must be a list"),
        ([[4], []], "mean", r"texts\[1\] is empty"),
        ([[4] * 2049], "mean", r"texts\[0\] has 2,049 tokens"),
        ([[4]], "max", "pooling must be"),
    ],
)
def test_bad_input(texts, pooling, message):
    with pytest.raises(cj.CombsError, match=message):
        cj.sentence_embeddings(tiny_model(), texts, pooling=pooling)
