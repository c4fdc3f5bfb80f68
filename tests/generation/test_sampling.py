"""Each rule draws from the distribution that transformers' processors give."""

import functools

import jax
import numpy as np
import pytest

from combs_jax.generation.sampling import History, _kth_of_few, _kth_of_many, choose, sampling_rules
from tests.generation.support import assert_drawn_from

DRAWS, VOCAB, SEEN = 4000, 600, [3, 300, 300, 599, 17]
LOGITS = np.random.default_rng(0).normal(size=VOCAB).astype(np.float32) * 2 - 5
LOGITS[SEEN] = [2.0, -0.2, -0.2, 1.0, -1.0]
RULES = [
    {"temperature": 1.0},
    {"temperature": 0.4},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 3.0, "top_k": 100},
    {"temperature": 1.0, "top_k": 5000},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 9.0, "top_p": 0.05},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 1.5, "min_p": 0.1},
    {"temperature": 1.0, "repetition_penalty": 3.0},
    {"temperature": 2.0, "top_k": 40, "top_p": 0.7, "min_p": 0.02, "repetition_penalty": 1.5},
    {"temperature": 2.0, "top_k": 60, "top_p": 0.9, "min_p": 0.3},
]
compiled_choose = jax.jit(functools.partial(choose, is_argmax=False))


@pytest.mark.parametrize("rules", RULES, ids=lambda rules: " ".join(f"{k}={v}" for k, v in rules.items()))
def test_draws_follow_transformers(rules):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.tensor(LOGITS[None])
    for name, processor in processors.items():
        scores = processor(rules[name])(torch.tensor([SEEN]), scores) if name in rules else scores
    lengths = np.full(DRAWS, len(SEEN), np.int32)
    history = History(np.tile(np.int32([*SEEN, LOGITS.argsort()[-2]]), (DRAWS, 1)), lengths, lengths)
    streams = np.random.default_rng(1).integers(0, 2**32, (DRAWS, 2), np.uint32)
    tokens = compiled_choose(np.tile(LOGITS, (DRAWS, 1)), history, streams, sampling_rules(**rules))
    assert_drawn_from(np.asarray(tokens), scores.double().softmax(-1)[0].numpy())


@pytest.mark.parametrize("way", [_kth_of_few, _kth_of_many])
def test_the_kth_score_of_a_real_vocabulary_is_exact(way):
    rng, way = np.random.default_rng(0), jax.jit(way)
    spread = rng.normal(size=50_257).astype(np.float32)
    for scores in (spread, np.sort(spread), spread.round(1) - 9, np.where(spread > 3.5, spread, -np.inf)):
        for k in (1, 2, 50, 64):
            assert way(scores, np.int32(k)) == np.sort(scores)[-k]
