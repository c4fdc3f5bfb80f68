"""What `generate` and `stream` take, and what they refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import combs_jax as cj
from combs_jax.generation import PromptCache, plan
from combs_jax.params import ModelInfo
from tests.generation.support import assert_greedy, fix_plan, letter_tokenizer, uncached_logits, use_pace, watch
from tests.support import Compiles, log_softmax, tiny_params

INFO = ModelInfo(bos_id=0, eos_ids=(2, 71), context_length=300)


@pytest.fixture
def params(monkeypatch):
    """All calls here have the same shapes, and so share their programs."""
    fix_plan(monkeypatch)
    return tiny_params(info=INFO)


def test_text_messages_and_ids_mix_and_stream(params):
    tokenizer, messages = letter_tokenizer(), [{"role": "user", "content": "Hi"}]
    prompts = ["Once", messages, np.int64([4, 5]), "", []]
    options = {"tokenizer": tokenizer, "max_new_tokens": 30, "ignore_eos": True}
    results = cj.generate(params, iter(prompts), **options)
    assert_greedy(params, [tokenizer.encode("Once"), tokenizer.chat(messages), [4, 5], [0], [0]], results)
    assert [result.text for result in results] == [tokenizer.decode(result.tokens) for result in results]
    stop = results[0].text[9:12]
    stopped, pieces = (list(call(params, prompts, stop=stop, **options)) for call in (cj.generate, cj.stream))
    assert (stopped[0].text, stopped[0].finish_reason) == (results[0].text.split(stop)[0], "stop")
    for result in stopped:
        own = [piece for piece in pieces if piece.index == result.index]
        assert "".join(piece.text for piece in own) == result.text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [result.finish_reason]


def test_any_eos_id_stops_only_its_own_row(params):
    prompts = [[token] for token in range(20)]
    whole, results = (cj.generate(params, prompts, max_new_tokens=12, ignore_eos=flag) for flag in (True, False))
    for full, result in zip(whole, results, strict=True):
        end = next((place + 1 for place, token in enumerate(full.tokens) if token in INFO.eos_ids), None)
        assert (result.tokens, result.finish_reason) == (full.tokens[:end], "stop" if end else "length")
    assert {result.tokens[-1] for result in results} > set(INFO.eos_ids)
    assert results[0].text is None


def test_nothing_to_do_compiles_nothing(params):
    with Compiles() as names:
        assert cj.generate(params, [], max_new_tokens=5) == []
        (result,) = cj.generate(params, ["a"], tokenizer=letter_tokenizer(), max_new_tokens=0, logprobs=True)
    assert (result, names) == (cj.Generation([], "", "length", []), [])


def test_a_seed_gives_each_prompt_its_own_stream(params):
    def sample(prompts, **options):
        options = {"seed": 1, "temperature": 1.0, "max_new_tokens": 10, "ignore_eos": True} | options
        return [result.tokens for result in cj.generate(params, prompts, **options)]

    (alone,) = sample([[4, 5]])
    crowd = sample([[9] * 70, [1], [4, 5], [8], [4, 5]])
    assert alone == crowd[2] != crowd[4]
    assert sample([[4, 5]], n=2) == [crowd[2], crowd[4]]
    assert sample([[4, 5]], max_new_tokens=4) == [alone[:4]]
    assert alone != sample([[4, 5]], seed=2)[0]
    assert sample([[4, 5]], seed=None) != sample([[4, 5]], seed=None)


def test_logprobs_are_the_models_own(params):
    (result,) = cj.generate(params, [[4, 5]], max_new_tokens=9, temperature=2, top_k=5, seed=0, logprobs=True)
    logprobs = log_softmax(uncached_logits(params, [4, 5], result.tokens))
    np.testing.assert_allclose(result.logprobs, logprobs[range(len(logprobs)), result.tokens], atol=1e-4)


@pytest.mark.parametrize("pace", [plan.CPU, plan.ACCELERATOR], ids=["cpu", "accelerator"])
def test_changing_a_value_compiles_nothing(params, monkeypatch, pace):
    use_pace(monkeypatch, pace)
    greedy = cj.generate(params, [[4, 5]], max_new_tokens=9)
    if not pace.branches:  # there, plain greedy has a program of its own
        cj.generate(params, [[4, 5]], max_new_tokens=9, temperature=1)
    with Compiles() as names:
        for rules in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1.0}, {"temperature": 1e-30}):
            assert cj.generate(params, [[4, 5]], max_new_tokens=9, **{"temperature": 0.7} | rules) == greedy
        cj.generate(params, [[4, 5]], max_new_tokens=20, repetition_penalty=2, top_k=90, stop_ids=[1, 3], seed=5)
    assert names == []


def only(allowed, logits, history):
    """The token that `allowed` lists for this place in the answer; the prompt's first one must be in sight."""
    token = allowed[history.length - history.prompt_length] + history.tokens[0] + history.tokens[history.length]
    return jnp.where(jnp.arange(len(logits)) == token, logits, -jnp.inf)


def test_a_logits_function_sees_its_history_and_takes_data(params):
    def run(allowed, **options):
        logits_fn = jax.tree_util.Partial(only, np.int32(allowed))
        results = cj.generate(params, [[1], [11, 5]], max_new_tokens=3, logits_fn=logits_fn, **options)
        return [result.tokens for result in results]

    assert run([30, 31, 32], temperature=1.0, top_p=0.5) == [[30, 31, 32], [40, 41, 42]]
    with Compiles() as names:
        assert run([5, 5, 6], temperature=1.0, top_k=3) == [[5, 5, 6], [15, 15, 16]]
        with pytest.raises(cj.CombsError, match="prompt 1: the logits are NaN, or allow no token"):
            run([5, 90, 5], temperature=1.0, top_p=0.5)
    assert names == []


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_raise(params, temperature):
    broken = params.replace(final_norm=np.full(32, np.nan, np.float32))
    with pytest.raises(cj.CombsError, match="NaN"):
        cj.generate(broken, [[1]], max_new_tokens=3, temperature=temperature, top_p=0.5)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("text", {}, r"pass \[prompt\]"),
        ([1, 2], {}, r"pass \[prompt\]"),
        ([{"role": "user", "content": "Hi"}], {}, r"pass \[prompt\]"),
        ([[1], "text"], {}, "prompt 1: text needs tokenizer"),
        (["a", "\ud800"], {"tokenizer": letter_tokenizer()}, "prompt 1: .*Unicode"),
        ([[1], [1, 97]], {}, "prompt 1: token id 97"),
        ([[1], [-1]], {}, "prompt 1: token id -1"),
        ([[1.5]], {}, "prompt 0: .*integer"),
        ([[1], None], {}, "prompt 1"),
        ([[1], [1] * 301], {}, "prompt 1 has 301 tokens.*context of 300; shorten"),
        ([[1], [1] * 298], {}, "prompt 1 .*lower max_new_tokens to 2"),
        ([[1]], {"max_new_tokens": [1, 2]}, "one for each"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens"),
        ([], {"max_new_tokens": None}, "max_new_tokens"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"top_p": 90}, "top_p must be a number from 0 to 1"),
        ([[1]], {"top_k": 0.5}, "top_k"),
        ([[1]], {"repetition_penalty": 0}, "repetition_penalty"),
        ([[1]], {"n": 0}, "n must"),
        ([[1]], {"n": 10**9}, "at most"),
        ([[1]], {"seed": "x"}, "seed"),
        ([[1]], {"stop": ["x"]}, "need tokenizer"),
        ([[1]], {"stop": [3]}, "stop_ids"),
        ([[1]], {"stop_ids": [97]}, "stop_ids"),
        ([[1]], {"tokenizer": "gpt2"}, "load_tokenizer"),
        ([[1]], {"draft": "small"}, "'ngram'"),
        ([[1]], {"draft": tiny_params(vocab_size=50)}, "share a tokenizer"),
        ([[1]], {"draft": "ngram", "draft_tokens": 16}, "draft_tokens"),
        ([[1]], {"batch_size": 0}, "batch_size"),
        ([[1]], {"cache_kind": "ring"}, "kind"),
        ([[1]], {"cache_dtype": "float16"}, "int8"),
        ([[1], [2]], {"prompt_cache": PromptCache()}, "single sequence"),
        ([[1]], {"do_sample": True}, "no option 'do_sample'"),
    ],
)
def test_bad_input_is_refused_before_any_work(params, monkeypatch, prompts, options, message):
    passes = watch(monkeypatch, "decode")
    with pytest.raises(cj.CombsError, match=message):
        cj.stream(params, prompts, **{"max_new_tokens": 3} | options)
    assert passes == []
