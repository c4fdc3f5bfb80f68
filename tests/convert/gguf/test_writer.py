import dataclasses
import warnings

import gguf
import pytest

import combs_jax as cj
from tests.convert.gguf.support import VOCAB, assert_same_weights, contents, tiny_tokenizer, write
from tests.support import tiny_params

MISTRAL = cj.ModelInfo("mistral", 1, (2, 7, 8, 9), 0, 512)


def test_bfloat16_and_packed_weights_are_written_as_they_are(tmp_path):
    params = cj.quantize(tiny_params((None,), "bfloat16", head="tied"), "q5_1")
    cj.save(params, path := tmp_path / "model.gguf", format="gguf")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (types["token_embd.weight"], types["blk.0.attn_output.weight"]) == ("Q5_1", "BF16")
    again = cj.load(path, packed=True)
    assert (again.spec, again.info) == (params.spec, params.info)
    assert_same_weights(again, params)


@pytest.mark.parametrize(
    "settings", [{"windows": (8, 8)}, {"windows": (None,), "rope": cj.Rope(1e4, 8, "dynamic", 4.0, 8)}], ids=str
)
def test_what_llama_cpp_lacks_limits_its_context_and_survives_for_us(settings, tmp_path):
    params = tiny_params(info=MISTRAL, vocab_size=VOCAB, **settings)
    with pytest.warns(UserWarning, match="context of 8 tokens") as caught:
        cj.save(params, path := tmp_path / "model.gguf", format="gguf", tokenizer=tiny_tokenizer())
    assert caught[0].filename == __file__
    keys, tensors = contents(path)
    assert (keys["llama.context_length"], keys["tokenizer.ggml.eot_token_id"]) == (8, 7)
    again = cj.load(path)
    assert (again.spec, again.info) == (params.spec, params.info)

    edited = cj.load(write(tmp_path / "edited.gguf", keys | {"llama.context_length": 100}, tensors))
    assert (edited.spec, edited.info) == (params.spec, dataclasses.replace(params.info, context_length=100))


def test_a_window_beyond_the_context_needs_no_warning(tmp_path):
    with warnings.catch_warnings(action="error"):
        cj.save(tiny_params((512,), info=MISTRAL), tmp_path / "model.gguf", format="gguf")
    assert cj.load_spec(tmp_path / "model.gguf").layers[0].window == 512


@pytest.mark.parametrize(
    ("switches", "message"),
    [
        ({"activation": "relu"}, "llama differs in its activation"),
        ({"attn_softcap": 5.0}, "attn_softcap"),
        ({"biases": ("head",)}, "biases"),
        ({"rope": cj.Rope(1e4, 8, "yarn", 4.0, 512, beta_fast=2.0, truncate=False)}, "RoPE"),
        ({"rope": cj.Rope(1e4, 4)}, "rotates 4"),
        ({"head": "absent"}, "tie_embeddings"),
    ],
)
def test_a_spec_that_llama_cpp_would_run_wrongly_is_refused(switches, message, tmp_path):
    with pytest.raises(cj.CombsError, match=message):
        cj.save(tiny_params((None,), info=MISTRAL, **switches), tmp_path / "model.gguf", format="gguf")
    assert not list(tmp_path.iterdir())
