import dataclasses

import numpy as np
import pytest

import combs_jax as cj
from combs_jax.evaluation import targets
from combs_jax.params import ModelInfo
from tests.evaluation.support import alone, expected, few_shot_pairs, tiny_model, tiny_tokenizer
from tests.support import Compiles, from_hf, hf_logits, log_softmax, random_tokens, relative_error, tiny_hf, tiny_params


def check(params, pairs):
    scores = cj.score(params, pairs)
    for pair, got in zip(pairs, scores, strict=True):
        logprobs, greedy = expected(params, *pair)
        np.testing.assert_allclose(got.token_logprobs, logprobs, atol=1e-4)
        assert got.logprob == pytest.approx(sum(got.token_logprobs))
        assert got.is_greedy == greedy
    return scores


def test_shared_prefixes_give_the_scores_of_each_pair_alone():
    check(tiny_model(), few_shot_pairs())


def test_a_prefix_may_be_longer_than_a_pack():
    check(tiny_model(), [*few_shot_pairs(block=900, questions=4), ([3], random_tokens(1000).tolist())])


def test_plain_rows():
    check(tiny_model(), [(ids[:3], ids[3 : 510 - row]) for row, ids in enumerate(random_tokens((4, 512)).tolist())])


def test_bfloat16_is_no_farther_from_float32_than_transformers_own():
    model, pairs = tiny_hf("mistral", sliding_window=6).bfloat16(), few_shot_pairs(block=20, questions=8)

    def theirs():
        rows = [(log_softmax(hf_logits(model, [a + b])[0, len(a) - 1 : -1]), b) for a, b in pairs]
        return np.concatenate([logprobs[range(len(b)), b] for logprobs, b in rows])

    ours = np.concatenate([result.token_logprobs for result in cj.score(from_hf(model, dtype="bfloat16"), pairs)])
    narrow = theirs()
    model.float()
    assert 0 < relative_error(ours, theirs()) <= relative_error(narrow, theirs())


def test_against_transformers():
    model, pairs = tiny_hf("mistral", sliding_window=6), few_shot_pairs(block=20, questions=8)
    for (context, continuation), got in zip(pairs, cj.score(from_hf(model, dtype="float32"), pairs), strict=True):
        logprobs = log_softmax(hf_logits(model, [context + continuation])[0, len(context) - 1 : -1])
        np.testing.assert_allclose(got.token_logprobs, logprobs[range(len(continuation)), continuation], atol=1e-4)


@pytest.mark.parametrize(
    "rope",
    [
        cj.Rope(1e4, 8, "dynamic", factor=4.0, original_length=30),
        cj.Rope(1e4, 8, "longrope", original_length=30, divisors=(1.0,) * 4, long_divisors=(2.0, 3.0, 5.0, 9.0)),
    ],
    ids=["dynamic", "longrope"],
)
def test_a_prefix_is_shared_only_between_equal_frequencies(rope):
    ids = random_tokens(90).tolist()
    check(tiny_params((None,), rope=rope), [(ids[:20], ids[20:end]) for end in (25, 31, 32, 40, 90)])


def test_is_greedy_needs_every_token():
    params, ids = tiny_model(), [5, 6]
    for _ in range(3):
        ids.append(int(alone(cj.forward, params, ids)[-1].argmax()))
    pairs = [(ids[:2], ids[2:]), (ids[:2], [*ids[2:4], (ids[4] + 1) % 97])]
    assert [result.is_greedy for result in check(params, pairs)] == [True, False]


def test_order_changes_nothing_and_other_jobs_compile_nothing():
    pairs = few_shot_pairs(questions=300)
    scores = cj.score(tiny_model(), pairs)
    with Compiles() as names:
        assert cj.score(tiny_model(), pairs[::-1])[::-1] == scores
        cj.score(tiny_model(), few_shot_pairs(seed=1, block=300, questions=330))
    assert names == []


def test_one_row_of_logits_serves_all_choices(monkeypatch):
    heights, run = [], targets._run_head
    monkeypatch.setattr(targets, "_run_head", lambda *args: heights.append(len(args[3])) or run(*args))
    scores = cj.score(tiny_model(), [(random_tokens(100), [token]) for token in range(97)])
    assert np.exp([result.logprob for result in scores]).sum() == pytest.approx(1, abs=1e-5)
    assert len(heights) == 1 and heights[0] <= 128


@pytest.mark.parametrize(
    ("pair", "context", "continuation"),
    [
        (("x", " ab"), "<s>x", " ab"),
        (("x ", "ab"), "<s>x", " ab"),
        (("x\n\n", "b"), "<s>x", "\n\nb"),
        (("<s>x", "b"), "<s>x", "b"),
        (("", "ab"), "<s>", "ab"),
        (("", "<s>ab"), "<s>", "ab"),
        ((" ", "ab"), "<s>", " ab"),
        (("x", [4]), "<s>x", "b"),
        (([4], "x"), "b", "x"),
    ],
)
@pytest.mark.parametrize("frame", ["<s> $A", "<s> $A </s>"])
def test_strings_get_one_bos_and_give_trailing_space_to_the_continuation(pair, context, continuation, frame):
    tokenizer = tiny_tokenizer(frame)
    ids = tokenizer.encode_batch([context, continuation], add_special_tokens=False)
    assert cj.score(tiny_model(), [pair], tokenizer=tokenizer) == cj.score(tiny_model(), [ids])


def test_empty_parts():
    params = tiny_model()
    assert cj.score(params, []) == []
    assert cj.score(params, [([4], []), ([], [4])]) == [cj.Score(0.0, [], True), *cj.score(params, [([1], [4])])]
    without_bos = dataclasses.replace(params, info=ModelInfo(eos_ids=(2,)))
    assert cj.score(without_bos, [([], [4])]) == cj.score(params, [([2], [4])])
    with pytest.raises(cj.CombsError, match="pair 0 has an empty context"):
        cj.score(tiny_params(), [([], [4])])


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ("text", "pairs must be a list"),
        (("ab", "cd"), r"pair 0 must be \(context, continuation\)"),
        ([("a", "b", "c")], "pair 0 must be"),
        ([([1], [2]), ([1] * 2048, [2])], "pair 1 has 2,049 tokens"),
        ([([1], [2]), ([1], [97])], "token id 97 at pair 1"),
        ([([-1], [2])], "token id -1 at pair 0"),
        ([([1.5], [2])], "the context of pair 0 must be integer"),
        ([([1], None)], "the continuation of pair 0"),
        ([([1], 2)], "the continuation of pair 0 must have the shape"),
        ([("at", "h")], "pair 0 has no token of its own"),
    ],
)
def test_bad_pairs_are_refused_by_index(pairs, message):
    with pytest.raises(cj.CombsError, match=message):
        cj.score(tiny_model(), pairs, tokenizer=tiny_tokenizer())


def test_strings_need_a_tokenizer():
    with pytest.raises(cj.CombsError, match="need a tokenizer"):
        cj.score(tiny_model(), [("a", "b")])
