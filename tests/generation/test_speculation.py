"""A draft changes how many passes an answer takes, and nothing else."""

import numpy as np
import pytest

import combs_jax as cj
from combs_jax.generation import ngram, plan
from tests.generation.support import (
    assert_drawn_from,
    assert_greedy,
    fix_plan,
    related_prompts,
    uncached_logits,
    use_pace,
    watch,
)
from tests.support import log_softmax, tiny_params


def near(params):
    """A draft that is often right, and often wrong."""
    return params.replace(final_norm=np.asarray(params.final_norm) * np.tile(np.float32([0.6, 1.4]), 16))


def test_a_guess_follows_the_longest_and_then_the_latest_match():
    rows = [[1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3], [7, 8, 1, 7, 8, 2, 7, 8], [4, 5, 4, 5, 4, 5], [3]]
    tokens, mask = cj.pad(rows)
    guesses, trusted = ngram.guess(tokens, mask.sum(1), 3)
    assert np.asarray(guesses)[:3].tolist() == [[4, 5, 9], [2, 7, 8], [4, 5, 4]]
    assert np.asarray(trusted).tolist() == [True, False, True, False]


@pytest.mark.parametrize(("draft", "pool"), [("ngram", 0), ("model", 0), ("model", 12)])
def test_answers_are_unchanged_on_wrapped_rings_and_shared_pages(monkeypatch, draft, pool):
    params = tiny_params()
    fix_plan(monkeypatch, pool, not pool)
    for seed in range(3):
        use_pace(monkeypatch, plan.CPU, queued=seed % 2)
        prompts, budgets = related_prompts(seed)
        options = {"max_new_tokens": budgets, "stop_ids": [7][:seed], "logprobs": True}
        drafted = options | {"draft": near(params) if draft == "model" else draft}
        assert_greedy(params, prompts, cj.generate(params, prompts, **drafted))
        sampling = {"temperature": 0.3, "top_p": 0.9, "repetition_penalty": 1.1, "seed": seed}
        plain, fast = (cj.generate(params, prompts, **one, **sampling) for one in (options, drafted))
        assert [(one.tokens, one.finish_reason) for one in plain] == [(one.tokens, one.finish_reason) for one in fast]


def test_speculative_samples_have_the_models_distribution():
    params, prompt = tiny_params(), [5, 6, 7]
    options = {"temperature": 1.0, "top_k": 4, "seed": 0, "draft": near(params), "draft_tokens": 2, "batch_size": 64}
    results = cj.generate(params, [prompt], max_new_tokens=2, n=2000, **options)

    def probabilities(before):
        logits = uncached_logits(params, prompt + before, [0])[0]
        return np.exp(log_softmax(np.where(logits >= np.sort(logits)[-4], logits, -np.inf)))

    joint = [p * probabilities([token]) if p else np.zeros(97) for token, p in enumerate(probabilities([]))]
    assert_drawn_from([97 * one.tokens[0] + one.tokens[1] for one in results], np.concatenate(joint))


def cycle(logits, history):
    return logits.at[history.length % 10].add(1e3)


def test_right_guesses_save_passes(monkeypatch):
    params, calls = tiny_params(), watch(monkeypatch, "decode")
    use_pace(monkeypatch, plan.CPU)  # whose streams take one step a call
    fix_plan(monkeypatch, 12)
    prompt = [*range(10), 0, 1, 2]
    pieces = list(cj.stream(params, [prompt], max_new_tokens=40, draft="ngram", logits_fn=cycle))
    assert [token for piece in pieces for token in piece.tokens] == [index % 10 for index in range(13, 53)]
    assert len(calls) == 40 // 8
    pieces = cj.stream(params, [prompt], max_new_tokens=40, draft=params, temperature=1.0, seed=0, logprobs=True)
    assert [len(piece.tokens) for piece in pieces] == [4] * 10
