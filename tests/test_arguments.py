"""Mistakes that several public functions must name alike."""

import jax
import pytest

import combs_jax as cj
from tests.evaluation.support import tiny_tokenizer
from tests.support import tiny_params

WITH_A_TOKENIZER = {
    "generate": lambda params, **options: cj.generate(params, ["ab"], max_new_tokens=1, **options),
    "score": lambda params, **options: cj.score(params, [("a", "b")], **options),
    "perplexity": lambda params, **options: cj.perplexity(params, ["ab"], **options),
    "sentence_embeddings": lambda params, **options: cj.sentence_embeddings(params, ["ab"], **options),
    "save": lambda params, **options: cj.save(params, "model", **options),
}


@pytest.mark.parametrize("name", WITH_A_TOKENIZER)
def test_another_models_tokenizer_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cj.CombsError, match="it has 75 tokens, and the model 2,000"):
        WITH_A_TOKENIZER[name](tiny_params(vocab_size=2000), tokenizer=tiny_tokenizer())
    with pytest.raises(cj.CombsError, match=r"must come from combs_jax\.load_tokenizer"):
        WITH_A_TOKENIZER[name](tiny_params(), tokenizer="org/model")


@pytest.mark.parametrize(
    ("name", "others"),
    [("init_cache", (1, 8)), ("quantize", ("q8_0",)), ("dequantize", ()), ("to_tensors", ()), ("unpatch", ())],
)
def test_a_name_in_place_of_params(name, others):
    with pytest.raises(cj.CombsError, match="params must come from load"):
        getattr(cj, name)("org/model", *others)


def test_init_params_names_its_arguments():
    with pytest.raises(cj.CombsError, match="a JAX random key"):
        cj.init_params(tiny_params().spec, 0)
    with pytest.raises(cj.CombsError, match="must be an ArchSpec"):
        cj.init_params(tiny_params(), jax.random.key(0))
