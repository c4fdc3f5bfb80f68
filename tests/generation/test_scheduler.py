"""Batching never changes an answer, computes what is shared once, and compiles little."""

import copy

import jax
import numpy as np
import pytest

import combs_jax as cj
from combs_jax.cache.state import empty_cache
from combs_jax.generation import PromptCache, plan, programs
from tests.generation.support import assert_greedy, fix_plan, prefilled, related_prompts, use_pace, watch
from tests.support import Compiles, from_hf, random_tokens, tiny_hf, tiny_params


@pytest.mark.parametrize(
    ("pool", "rings"), [(7, False), (7, True), (0, True)], ids=["pages", "pages and rings", "rows and rings"]
)
def test_each_answer_equals_its_solo_uncached_run(monkeypatch, pool, rings):
    """The pool is so small that pages are reused at once, and sequences wait for them."""
    params = tiny_params()
    fix_plan(monkeypatch, pool, rings)
    for seed in range(12):
        use_pace(monkeypatch, queued=seed % 2)
        prompts, budgets = related_prompts(seed)
        stops = [7, 11, 50][: seed % 4]
        results = cj.generate(params, prompts, max_new_tokens=budgets, stop_ids=stops, logprobs=True, n=1 + seed % 3)
        assert_greedy(params, [prompts[result.index] for result in results], results)
        assert [(one.index, one.sample) for one in results] == [(i, j) for i in range(14) for j in range(1 + seed % 3)]
        for result in results:
            assert not set(result.tokens[:-1]) & set(stops)
            assert result.finish_reason == ("stop" if result.tokens[-1] in stops else "length")
            assert result.finish_reason == "stop" or len(result.tokens) == budgets[result.index]


@pytest.mark.parametrize("kind", ["paged", "contiguous"])
def test_an_int8_cache_answers_as_a_loop_over_decode(kind):
    params, prompts = tiny_params(), random_tokens((2, 70))
    results = cj.generate(params, prompts, max_new_tokens=8, cache_kind=kind, cache_dtype="int8")
    logits, cache = cj.prefill(params, prompts, cj.init_cache(params, 2, 128, dtype="int8"))
    for step in range(8):
        tokens = np.asarray(logits).argmax(-1)
        assert [result.tokens[step] for result in results] == tokens.tolist()
        logits, cache = cj.decode(params, tokens, cache)


def test_a_thousand_prompts_compile_six_programs_at_most_and_then_none(monkeypatch):
    use_pace(monkeypatch, pass_tokens=1024, lanes=32, cheap_lanes=8)
    params = tiny_params()

    def run(seed):
        rng = np.random.default_rng(seed)
        prompts = [rng.integers(0, 97, rng.integers(1, 90)).tolist() for _ in range(1000)]
        with Compiles() as names:
            results = cj.generate(params, prompts, max_new_tokens=rng.integers(0, 12, 1000))
        return prompts, results, names

    assert len(run(0)[2]) <= 6
    prompts, results, names = run(1)
    assert names == []
    assert_greedy(params, prompts[::40], results[::40])


@pytest.mark.parametrize("committed", [False, True])
def test_one_prompt_takes_one_pass_and_two_decoder_programs(monkeypatch, committed):
    params = tiny_params(windows=(None,), seed=int(committed), hidden_size=16)
    params = jax.device_put(params, jax.devices()[0]) if committed else params
    passes, steps = watch(monkeypatch, "prefill"), watch(monkeypatch, "decode")
    with Compiles() as names:
        cj.generate(params, [random_tokens(512)], max_new_tokens=100)
        cj.generate(params, [random_tokens(400)], max_new_tokens=300)
    assert sorted(names) == ["jit(decode)", "jit(empty_cache)", "jit(prefill)"]
    assert [call[2].shape for call in passes] == [(1, 512)] * 2
    assert {call[3].sources.shape for call in steps} == {(1,)}


def test_shared_prefixes_and_samples_are_prefilled_once(monkeypatch):
    params, passes = tiny_params(), watch(monkeypatch, "prefill")
    fix_plan(monkeypatch)
    stems = random_tokens((2, 128)).tolist()
    prompts = [stems[index % 2] + [index] * 11 for index in range(8)]
    cj.generate(params, prompts, max_new_tokens=3, n=5)
    assert prefilled(passes) == 2 * 128 + 8 * 10


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_the_loop_copies_neither_the_cache_nor_the_weights(monkeypatch, draft):
    program, calls = programs.decode, watch(monkeypatch, "decode")
    use_pace(monkeypatch)
    fix_plan(monkeypatch, 4096)
    params = tiny_params(dtype="bfloat16", vocab_size=20_000, hidden_size=128, head="tied")
    cj.generate(params, [[1], [2]], max_new_tokens=1, draft=draft, cache_dtype="float32")
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), calls[0][1])
    memory = program.lower(calls[0][0], shapes, *calls[0][2:]).compile().memory_analysis()
    one_layer = 4096 * 64 * 2 * 2 * 8 * 4
    assert memory.alias_size_in_bytes >= 2 * one_layer
    assert memory.temp_size_in_bytes < 4 * 20_000 * 128 < one_layer


class Planned(Exception):
    """Ends a call as soon as its plan is known."""


def planned(monkeypatch, free, params, prompts, **options):
    def stop(job, chosen, *_):
        raise Planned(chosen)

    use_pace(monkeypatch)
    monkeypatch.setattr(plan, "free_bytes", lambda _: free)
    monkeypatch.setattr("combs_jax.generation.api.Scheduler", stop)
    with pytest.raises(Planned) as caught:
        cj.generate(params, prompts, **{"max_new_tokens": 128} | options)
    return caught.value.args[0]


def test_the_batch_is_sized_from_free_memory(monkeypatch):
    params, prompts = tiny_params(windows=(None, 8, 8, 8)), random_tokens((300, 2000))
    roomy = planned(monkeypatch, 2**33, params, prompts)
    assert (roomy.lanes, roomy.rings, roomy.piece * roomy.pieces) == (256, False, 4096)
    assert planned(monkeypatch, 2**33, params, prompts, batch_size=5).lanes == 5
    for kind in ("paged", "contiguous"):
        for free in (2**22, 2**24, 2**26):
            tight = planned(monkeypatch, free, params, prompts, cache_kind=kind)
            shapes = params.spec, tight.rows, tight.max_len, tight.pool, np.dtype("float32"), tight.rings
            cache = empty_cache.eval_shape(params.final_norm, *shapes)
            assert tight.rings and tight.lanes < 256
            assert free / 8 < sum(leaf.size * 4 for leaf in jax.tree.leaves(cache)) < free
    with pytest.raises(cj.CombsError, match=r"prompt 1 .* need a cache of"):
        cj.generate(params, [[1], [2]], max_new_tokens=[1, 10**6])


def test_a_prompt_cache_prefills_only_what_is_new(monkeypatch):
    params, kept, passes = tiny_params(), PromptCache(), watch(monkeypatch, "prefill")

    def turn(prompt, model=params):
        passes.clear()
        (result,) = cj.generate(model, [prompt], max_new_tokens=90, prompt_cache=kept)
        assert_greedy(model, [prompt], [result])
        return prompt + result.tokens, prefilled(passes)

    history, _ = turn(random_tokens(30).tolist())
    history, count = turn([*history, *range(20)])
    assert count <= 21
    assert turn([*history[:9], 96, 96, 96])[1] == 2  # far beyond what a ring could rewind
    assert turn(history[:20], tiny_params(seed=1))[1] == 19
    next(cj.stream(params, [history[:20]], max_new_tokens=90, prompt_cache=kept))  # and abandoned
    assert turn(history[:20])[1] == 19


def test_longrope_rows_are_prefilled_again_at_the_boundary(monkeypatch):
    factors = {"divisors": (1.0, 1.1, 1.2, 1.3), "long_divisors": (2.0, 3.0, 5.0, 9.0)}
    params = tiny_params(rope=cj.Rope(1e4, 8, "longrope", original_length=80, **factors))
    fix_plan(monkeypatch)
    stem = random_tokens(100).tolist()
    prompts = [stem[:length] for length in (70, 76, 80, 81, 100)]
    for draft in (None, "ngram"):
        for prompt, result in zip(prompts, cj.generate(params, prompts, max_new_tokens=8, draft=draft), strict=True):
            tokens, mask = cj.pad([prompt + result.tokens[:count] for count in range(8)])
            assert result.tokens == np.asarray(cj.prefill(params, tokens, mask=mask)[0]).argmax(-1).tolist()


def test_dynamic_rope_and_the_penalty_follow_transformers(monkeypatch):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny_hf(max_position_embeddings=72, rope_parameters=rope, eos_token_id=None)
    torch, stem = pytest.importorskip("torch"), random_tokens(140).tolist()
    fix_plan(monkeypatch)
    prompts = [stem[:length] for length in (68, 100, 140)]
    results = cj.generate(from_hf(model, dtype="float32"), prompts, max_new_tokens=12, repetition_penalty=1.3)
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": 12, "repetition_penalty": 1.3, "attention_mask": torch.ones_like(ids)}
        assert result.tokens == copy.deepcopy(model).generate(ids, **options)[0, len(prompt) :].tolist()
