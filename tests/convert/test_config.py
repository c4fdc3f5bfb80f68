import dataclasses
import json

import pytest

import combs_jax as cj
from combs_jax.convert import families
from combs_jax.convert.config import resolve_config
from combs_jax.convert.loading import describe
from combs_jax.model.rope import fixed_frequencies
from combs_jax.params import count_params
from tests.support import assert_close, hf_logits, random_tokens, tiny_hf

REFUSED = {"Mixtral-8x7B-v0.1": "mixtral.*experts", "Qwen3-30B-A3B": "qwen3_moe.*experts", "Qwen3-8B-FP8": "quantiz"}


def spec_of(model_type="llama", **config):
    return resolve_config({"model_type": model_type, **config})[0]


def test_released_configs_match_transformers_in_count_and_rotation(shared, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    paths = [path for path in sorted((shared / "data/configs").glob("*.json")) if path.stem not in REFUSED]
    assert len(paths) >= 25
    for path in paths:
        spec, config = cj.load_spec(path), transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config.get_text_config(), trust_remote_code=False)
        assert count_params(spec) == sum(weight.numel() for weight in model.parameters()), path.name

        rotary = type(model.model.rotary_emb)(model.config)
        for layer in set(spec.layers):
            own = f"{'sliding' if layer.window else 'full'}_attention_" * (model.config.model_type == "gemma3_text")
            if layer.rope:
                theirs = getattr(rotary, f"{own}inv_freq").numpy()
                assert fixed_frequencies(layer.rope) == pytest.approx(theirs, rel=1e-5), path.name
                assert layer.rope.attention_factor == pytest.approx(getattr(rotary, f"{own}attention_scaling"))

        (tmp_path / "config.json").write_text(config.to_json_string())  # in the version 5 spelling
        assert cj.load_spec(tmp_path) == spec, path.name


@pytest.mark.parametrize("name", REFUSED)
def test_released_configs_that_are_refused(shared, name):
    with pytest.raises(cj.CombsError, match=REFUSED[name]):
        cj.load_spec(shared / f"data/configs/{name}.json")


@pytest.mark.parametrize("model_type", list(families.FAMILIES))
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    config = pytest.importorskip("transformers").AutoConfig.for_model(model_type)
    assert resolve_config({"model_type": model_type}) == resolve_config(config.to_dict())


def test_gemma3s_sparse_text_config(shared):
    spec, info = describe(shared / "data/configs/gemma-3-4b-it.json")
    local, wide = cj.LayerSpec(cj.Rope(1e4, 256), 1024), cj.LayerSpec(cj.Rope(1e6, 256, "linear", 8.0))
    layers = tuple(wide if index % 6 == 5 else local for index in range(34))
    switches = {"norm_offset": 1.0, "post_norms": True, "qk_norm": "head", "attn_scale": 1 / 16}
    assert spec == cj.ArchSpec(
        262208, 2560, 10240, 8, 4, 256, layers, "tied", "gelu_tanh", embed_scale=2560**0.5, **switches
    )
    assert info == cj.ModelInfo("gemma3_text", 2, (1, 106), 0, 131072)


def test_gemma_27b_scales_scores_by_its_own_scalar(shared):
    spec = cj.load_spec(shared / "data/configs/gemma-2-27b.json")
    assert (spec.head_dim, spec.score_scale) == (128, 144**-0.5)


def test_both_spellings_of_rope():
    scaling = {"factor": 4.0, "original_max_position_embeddings": 64}
    old = spec_of(rope_theta=5e5, rope_scaling={"type": "yarn", **scaling})
    assert old == spec_of(rope_parameters={"rope_type": "yarn", "rope_theta": 5e5, **scaling})
    assert (old.layers[0].rope.theta, old.layers[0].rope.kind) == (5e5, "yarn")


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"rope_theta": 10.0, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 500.0}}),
        ("qwen2", {"use_sliding_window": True, "num_hidden_layers": 30}),
        ("gemma", {"hidden_act": "gelu"}),
        ("gemma3_text", {"rope_theta": 9.0, "rope_local_base_freq": 7.0, "sliding_window_pattern": 3}),
        (
            "phi3",
            {
                "rope_scaling": {
                    "type": "su",
                    "short_factor": [1.0] * 48,
                    "long_factor": [2.0] * 48,
                    "original_max_position_embeddings": 4096,
                }
            },
        ),
    ],
)
def test_a_config_means_what_transformers_makes_of_it(model_type, config):
    resaved = pytest.importorskip("transformers").AutoConfig.for_model(model_type, **json.loads(json.dumps(config)))
    assert spec_of(model_type, **config) == resolve_config(resaved.to_dict())[0]


def test_windows():
    def windows(*args, **config):
        return [layer.window for layer in spec_of(*args, **{"num_hidden_layers": 2} | config).layers]

    assert windows("mistral") == [4096, 4096]
    assert windows("mistral", sliding_window=None) == windows("llama", sliding_window=4) == [None, None]
    assert windows("mistral", layer_types=["full_attention", "sliding_attention"]) == [None, 4096]
    assert windows("qwen2", max_window_layers=0) == [None, None]
    assert windows("qwen3", use_sliding_window=True, num_hidden_layers=29) == [None] * 28 + [4096]


def test_harmless_keys_pass():
    assert spec_of("smollm2", pretraining_tp=2, rope_interleaved=False, anything={"at": "all"}) == spec_of()
    assert spec_of("mistral", attention_bias=True, partial_rotary_factor=0.5) == spec_of("mistral")


def test_token_ids():
    config = {"model_type": "llama", "eos_token_id": 2, "pad_token_id": -1, "bos_token_id": 128000}
    assert resolve_config(config, {"eos_token_id": [2, 5]})[1] == cj.ModelInfo("llama", None, (2, 5), None, 2048)
    assert resolve_config(config, {"do_sample": True})[1].eos_ids == (2,)


def test_dynamic_rope_stretches_the_context():
    config = {"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 4.0}}
    assert resolve_config(config)[1].context_length == 4 * 2048


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert"}, "unknown architecture 'bert'.*register_family"),
        ({"model_type": None}, "no model_type"),
        ({"model_type": "jamba"}, "'jamba' is a hybrid"),
        ({"model_type": "idefics3", "text_config": {"model_type": "mixtral"}}, "experts"),
        ({"model_type": "gemma3", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "xielu"}, "activation 'xielu'"),
        ({"rope_scaling": {"rope_type": "proportional"}}, "RoPE kind 'proportional'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "lacks the key 'factor'"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "needs 64 factors"),
        ({"rope_scaling": {"factor": 8.0}}, "no rope_type"),
        ({"rope_scaling": "yarn"}, "wrong kind"),
        ({"is_causal": False}, "causal"),
        ({"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "'linear_attention'"),
        ({"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}, "this family has none"),
        ({"layer_types": ["full_attention"]}, "1 entries for 32 layers"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be .* 1,024"),
        ({"vocab_size": 10**8}, "vocab_size must be"),
        ({"hidden_size": -1}, "hidden_size must be"),
        ({"hidden_size": "4096"}, "hidden_size must be"),
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"num_key_value_heads": 5}, "cannot share 5"),
        ({"rms_norm_eps": float("nan")}, "norm_eps must be"),
        ({"tie_word_embeddings": "false"}, "without quotes"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
    ],
)
def test_refusals(config, cause):
    with pytest.raises(cj.CombsError, match=cause):
        resolve_config({"model_type": "llama"} | config)


def test_a_spec_is_a_hashable_value():
    spec = spec_of("gemma2")
    assert len({spec, spec_of("gemma2"), dataclasses.replace(spec, layers=list(spec.layers))}) == 1
    assert len(repr(spec)) < 500
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.head_dim = 4
    with pytest.raises(cj.CombsError, match="LayerSpec"):
        dataclasses.replace(spec, layers=[None])


def test_a_family_from_outside_the_package(monkeypatch):
    """EXAONE 4 is not in the table. Without windows, it has OLMo 2's norms and Qwen 3's QK-norm."""
    model = tiny_hf("exaone4", sliding_window=None, layer_types=["full_attention"] * 2)
    config = model.config.to_dict()
    with pytest.raises(cj.CombsError, match="unknown architecture"):
        cj.from_tensors(config, model.state_dict())
    family = cj.Family(
        switches=lambda config: {"pre_norms": False, "post_norms": True, "qk_norm": "head"},
        names={"attn_out_norm": "post_attention_layernorm", "mlp_out_norm": "post_feedforward_layernorm"},
    )
    monkeypatch.setitem(families.FAMILIES, "exaone4", None)  # so that it is removed again
    cj.register_family("exaone4", family)
    params, tokens = cj.from_tensors(config, model.state_dict()), random_tokens((1, 9))
    assert params.info.family == "exaone4"
    assert_close(cj.forward(params, tokens)[0], hf_logits(model, tokens))
    with pytest.raises(cj.CombsError, match="Family"):
        cj.register_family("exaone4", {})
