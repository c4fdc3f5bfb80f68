import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import combs_jax as cj
from tests.evaluation.support import TEMPLATE, expected, tiny_model, tiny_tokenizer, write_checkpoint

lm_eval = pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.registry import get_model  # noqa: E402

from combs_jax.evaluation.harness import CombsLM  # noqa: E402

CHAT = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}, {"role": "assistant", "content": "a: "}]


def requests(*arguments):
    return [Instance("loglikelihood", {}, one, index) for index, one in enumerate(arguments)]


@pytest.fixture(scope="module")
def backends(smollm2):
    pytest.importorskip("torch")
    from lm_eval.models.huggingface import HFLM

    options = {"dtype": "float32", "max_length": 300}  # so that MMLU's and GSM8K's contexts are truncated
    return CombsLM(smollm2, **options), HFLM(smollm2, device="cpu", batch_size=2, **options)


@pytest.mark.parametrize(("name", "limit"), [("truthfulqa", 1), ("mmlu", 2), ("gsm8k", 2)])
def test_tasks_agree_with_the_hf_backend(backends, shared, name, limit, monkeypatch):
    from benchmarks.local_tasks import metrics, responses, run_task

    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it takes seconds to list packages
    got, want = (run_task(model, name, shared / "data" / "eval", limit, 6) for model in backends)
    assert any(responses(got))
    assert responses(got) == (responses(want) if name == "gsm8k" else pytest.approx(responses(want), rel=1e-3))
    assert metrics(got) and metrics(got) == pytest.approx(metrics(want), rel=1e-3)


def test_rolling_windows_agree_with_the_hf_backend(backends, shared):
    text = (shared / "data" / "eval" / "wikitext2-test.txt").read_text("utf-8")
    got, want = (model.loglikelihood_rolling(requests((text[:1500],), ("",), ("Hi.",))) for model in backends)
    assert got == pytest.approx(want, rel=1e-3)


def test_chat_prompts_agree_with_the_hf_backend(backends):
    for messages, prompt in ((CHAT[:2], True), (CHAT, False)):
        got, want = (model.apply_chat_template(messages, prompt) for model in backends)
        assert got == want


def test_registering_keeps_lm_evals_own_backends():
    script = "import combs_jax.evaluation.harness; from lm_eval.api.registry import get_model; get_model('dummy')"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(cj.__file__).parents[1])


def test_it_is_made_from_lm_evals_arguments(tmp_path):
    arguments = f"pretrained={write_checkpoint(tmp_path)},dtype=float32"
    model = get_model("combs_jax").create_from_arg_string(arguments, {"batch_size": "auto", "device": "cuda:0"})
    assert (model.params.dtype, model.max_length, model.batch_size, model.world_size) == (np.float32, 128, None, 1)


def test_long_contexts_lose_their_start_and_are_counted():
    model = CombsLM(tiny_model(), tiny_tokenizer(), max_length=4)
    got = model.loglikelihood(requests(("abcde", "fg"), ("ab", "cd")))
    want = [expected(tiny_model(), *pair)[0].sum() for pair in (([5, 6, 7], [8, 9]), ([1, 3, 4], [5, 6]))]
    assert [logprob for logprob, _ in got] == pytest.approx(want, rel=1e-4)
    assert model.get_model_info()["truncated_requests"] == 1
    with pytest.raises(cj.CombsError, match="the continuation of request 0 has 5 tokens"):
        model.loglikelihood(requests(("a", "bcdef")))


def test_rolling_starts_from_one_bos():
    got = CombsLM(tiny_model(), tiny_tokenizer()).loglikelihood_rolling(requests(("ab",), ("<s>ab",)))
    assert got == pytest.approx([expected(tiny_model(), [1], [3, 4])[0].sum()] * 2, rel=1e-4)


def test_each_request_generates_with_its_own_settings():
    model = CombsLM(tiny_model(), tiny_tokenizer())
    (whole,) = (
        result.text for result in cj.generate(tiny_model(), ["ab"], tokenizer=tiny_tokenizer(), max_new_tokens=8)
    )
    plain, stopped = {"max_gen_toks": 8}, {"max_gen_toks": 8, "until": whole[-1], "do_sample": False}
    got = model.generate_until(requests(("ab", plain), ("ab", stopped), ("<s>ab", plain)))
    assert got == [whole, whole.split(whole[-1])[0], whole]
    assert len(set(model.generate_until(requests(*[("ab", plain | {"do_sample": True})] * 3)))) > 1
    with pytest.raises(cj.CombsError, match="num_beams"):
        model.generate_until(requests(("ab", {"num_beams": 4})))


def test_a_system_message_is_left_out_where_the_template_refuses_it():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE
    model = CombsLM(tiny_model(), dataclasses.replace(tiny_tokenizer(), chat_templates={"default": strict}))
    assert model.apply_chat_template(CHAT, False) == "<s>[user]q</s>[assistant]a: "
    assert model.tokenizer_name != CombsLM(tiny_model(), tiny_tokenizer()).tokenizer_name
