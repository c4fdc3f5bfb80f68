import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import combs_jax as cj
from combs_jax.convert import hf_export
from combs_jax.convert.config import resolve_config
from combs_jax.convert.config_export import export_config
from combs_jax.convert.hf_export import write_hf
from combs_jax.convert.loading import describe
from combs_jax.model.rope import fixed_frequencies
from tests.model.test_families import MODELS, TOKENS, build, reference
from tests.support import assert_close, from_hf, hf_logits, tiny_hf, tiny_params

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def assert_same_weights(got, want):
    assert got.named().keys() == want.named().keys()
    for path, weight in want.named().items():
        assert got.named()[path].dtype == weight.dtype
        assert np.asarray(got.named()[path]).tobytes() == np.asarray(weight).tobytes(), path


def in_transformers(folder, loader="AutoModelForCausalLM"):
    loader = getattr(pytest.importorskip("transformers"), loader)
    model, report = loader.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    assert json.loads((folder / "config.json").read_text())["architectures"] == [type(model).__name__]
    return model


@pytest.mark.parametrize("name", MODELS)
def test_each_family_comes_back_exactly_and_runs_in_transformers(name, tmp_path):
    model, params = build(name)
    write_hf(params, tmp_path)
    again = cj.load(tmp_path, dtype="float32")
    assert (again.spec, again.info) == (params.spec, params.info)
    assert_same_weights(again, params)
    assert_close(reference(in_transformers(tmp_path), TOKENS), reference(model, TOKENS), 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_without_a_family_gets_one_that_fits(name, tmp_path):
    model, params = build(name)
    write_hf(params.replace(info=cj.ModelInfo()), tmp_path)
    assert_close(reference(in_transformers(tmp_path), TOKENS), reference(model, TOKENS), 1e-5)


def test_released_configs_come_back(shared):
    for path in sorted((shared / "data/configs").glob("*.json")):
        if not any(word in path.name for word in ("Mixtral", "A3B", "FP8")):
            spec, info = describe(path)
            assert resolve_config(export_config(spec, info)[1]) == (spec, info), path.name


def test_shards_keep_bfloat16_and_the_ids(tmp_path, monkeypatch):
    info = cj.ModelInfo(None, 1, (2, 5), 0, 300)
    params = tiny_params(dtype="bfloat16", info=info)
    monkeypatch.setattr(hf_export, "SHARD_BYTES", 20_000)
    write_hf(params, tmp_path)
    shards = list(tmp_path.glob("model-*-of-*.safetensors"))
    assert len(shards) > 2
    assert all(shard.stat().st_size < 22_000 for shard in shards)
    assert {file.stat().st_mode for file in tmp_path.iterdir()} == {(tmp_path / "config.json").stat().st_mode}
    again = cj.load(tmp_path)
    assert (again.spec, again.info) == (params.spec, dataclasses.replace(info, family="mistral"))
    assert_same_weights(again, params)

    model = in_transformers(tmp_path)
    assert (str(model.dtype), model.generation_config.eos_token_id) == ("torch.bfloat16", [2, 5])
    exact = jax.tree.map(lambda weight: np.asarray(weight, np.float32), params)
    assert_close(hf_logits(model.float(), TOKENS), cj.forward(exact, TOKENS)[0])


@pytest.mark.parametrize("kind", ["llama3", "longrope"])
def test_bare_divisors_give_the_same_logits(kind, tmp_path):
    params = from_hf(tiny_hf())
    llama3 = cj.Rope(1e4, 8, "llama3", 8.0, 128)
    divisors = fixed_frequencies(cj.Rope(1e4, 8)) / fixed_frequencies(llama3) if kind == "llama3" else [1, 3, 2, 7]
    layer = cj.LayerSpec(cj.Rope(1e4, 8, "divided", divisors=tuple(map(float, divisors))))
    params = params.replace(spec=dataclasses.replace(params.spec, layers=(layer, layer)))
    write_hf(params, tmp_path)
    assert cj.load_spec(tmp_path).layers[0].rope.kind == kind
    assert_close(hf_logits(in_transformers(tmp_path), TOKENS), cj.forward(params, TOKENS)[0])


def test_a_model_without_a_head_is_written_as_a_base_model(tmp_path):
    params = tiny_params(head="absent")
    write_hf(params, tmp_path)
    assert cj.load(tmp_path).spec == params.spec
    in_transformers(tmp_path, "AutoModel")


def test_packed_weights_are_unpacked(tmp_path):
    packed = cj.quantize(tiny_params((None,), num_heads=4), "q8_0")
    write_hf(packed, tmp_path)
    assert_same_weights(cj.load(tmp_path, dtype=jnp.float32), cj.dequantize(packed))


@pytest.mark.parametrize(
    ("family", "switches", "cause"),
    [
        ("llama", {"num_heads": 4}, r"llama \(spec.layers\[1\].window = 8\)"),
        ("llama", {"windows": (None,)}, "multiple of the heads"),
        ("phi3", {}, r"layers\[0\].window"),
        ("phi3", {"windows": (None,), "biases": ("q", "k", "v", "o")}, "biases"),
        ("phi3", {"windows": (None,), "rope": cj.Rope(1e4, 8, "linear", 2.0)}, "longrope"),
        (None, {"biases": ("head",)}, "any other family"),
    ],
)
def test_a_spec_that_transformers_would_misread_is_refused(family, switches, cause, tmp_path):
    with pytest.raises(cj.CombsError, match=cause):
        write_hf(tiny_params(info=cj.ModelInfo(family), **switches), tmp_path)
    assert not list(tmp_path.iterdir())
