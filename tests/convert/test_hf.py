"""Layouts of tensors, and folders as they really arrive."""

import json
import shutil
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import combs_jax as cj
from combs_jax.convert.hf import INDEX, WEIGHTS
from tests.support import assert_close, hf_logits, random_tokens, tiny_hf, tiny_params

CONFIG = {
    "model_type": "llama",
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
EMBED, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


@pytest.fixture
def tensors():
    return cj.to_tensors(tiny_params((None, None)))


@pytest.fixture
def folder(tmp_path, tensors):
    """A checkpoint in two shards."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    files = {name: SHARDS["layers.1" in name] for name in tensors}
    for shard in SHARDS:
        save_file({name: tensors[name] for name in tensors if files[name] == shard}, tmp_path / shard)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    return tmp_path


def assert_holds(params, tensors):
    got = cj.to_tensors(params)
    assert got.keys() == tensors.keys()
    for name, values in tensors.items():
        np.testing.assert_array_equal(got[name], values, strict=True)


def renamed(tensors, prefix, head="lm_head."):
    return {
        head + "weight" if name == HEAD else prefix + name.removeprefix("model."): tensors[name] for name in tensors
    }


@pytest.mark.parametrize(
    ("prefix", "head"),
    [
        ("model.", "lm_head."),
        ("", "lm_head."),
        ("model.text_model.", "lm_head."),
        ("language_model.model.", "language_model.lm_head."),
        ("model.language_model.", "lm_head."),
    ],
)
def test_every_prefix(tensors, prefix, head):
    ignorable = ["vision_tower.x.weight", "model.connector.y.weight", f"{prefix}layers.0.self_attn.rotary_emb.inv_freq"]
    stored = renamed(tensors, prefix, head) | dict.fromkeys(ignorable, np.ones(3))
    assert_holds(cj.from_tensors(CONFIG, stored), tensors)

    del stored[f"{prefix}embed_tokens.weight"]  # a tied model may keep either matrix
    params = cj.from_tensors(CONFIG | {"tie_word_embeddings": True}, stored)
    np.testing.assert_array_equal(params.embed, tensors[HEAD])


def test_an_explicit_prefix_picks_one_decoder(tensors):
    both = renamed(tensors, "a.model.", "a.lm_head.") | {f"b.{name}": 2 * values for name, values in tensors.items()}
    with pytest.raises(cj.CombsError, match=r"prefix=.*a\.model\..*b\.model\."):
        cj.from_tensors(CONFIG, both)
    assert_holds(cj.from_tensors(CONFIG, both, prefix="a.model"), tensors)


@pytest.mark.parametrize(
    ("tied", "stored", "kind"),
    [
        (True, "absent", "tied"),
        (True, "equal", "tied"),
        (True, "different", "separate"),
        (False, "absent", "absent"),
        (False, "equal", "separate"),
        (False, "different", "separate"),
    ],
)
def test_tying(tensors, tied, stored, kind):
    head = tensors.pop(HEAD)
    tensors |= {"absent": {}, "equal": {HEAD: tensors[EMBED].copy()}, "different": {HEAD: head}}[stored]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        params = cj.from_tensors(CONFIG | {"tie_word_embeddings": tied}, tensors)
    assert any("stored head" in str(warning.message) for warning in caught) == (tied and stored == "different")
    assert params.spec.head == kind
    assert params.head is None if kind != "separate" else np.array_equal(params.head, tensors[HEAD])


def test_an_untied_model_without_a_head_gives_states_but_no_logits(tensors):
    del tensors[HEAD]
    params, tokens = cj.from_tensors(CONFIG, tensors), random_tokens((1, 5))
    states, _ = cj.hidden_states(params, tokens)
    with pytest.raises(cj.CombsError, match=r"load\(\.\.\., tie_embeddings=True\)"):
        cj.forward(params, tokens)
    tied = cj.from_tensors(CONFIG, tensors, tie_embeddings=True)
    assert_close(cj.forward(tied, tokens)[0], np.asarray(states) @ tensors[EMBED].T)


def test_phis_fused_biases_and_a_bias_on_the_head():
    torch, model, tokens = pytest.importorskip("torch"), tiny_hf("phi3"), random_tokens((1, 9))
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.bias = torch.nn.Parameter(torch.randn(module.out_features, generator=generator))
    params = cj.from_tensors(model.config.to_dict(), model.state_dict())
    assert_close(cj.forward(params, tokens)[0], hf_logits(model, tokens))
    assert_holds(params, {name: values.numpy() for name, values in model.state_dict().items()})


def test_the_text_stack_of_multimodal_gemma3(tmp_path):
    """Only the sixth layer is global, and only its rotation is scaled."""
    transformers = pytest.importorskip("transformers")
    rope = {"rope_theta": 1e3, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    text = tiny_hf("gemma3_text", num_hidden_layers=6, sliding_window=4, final_logit_softcapping=2.0, **rope)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    model, tokens = transformers.Gemma3ForConditionalGeneration(config).eval(), random_tokens((1, 16))
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path)
    params = cj.load(tmp_path, dtype="float32")
    assert_close(cj.forward(params, tokens)[0], hf_logits(model, tokens))

    saved = json.loads((tmp_path / "config.json").read_text())
    old = {key: value for key, value in saved["text_config"].items() if key not in ("rope_parameters", "layer_types")}
    assert cj.from_tensors(saved | {"text_config": old | rope}, model.state_dict()).spec == params.spec


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({UP: None}, rf"lacks the tensor {UP}, of shape \(64, 32\)"),
        ({EMBED: None}, rf"lacks the tensor {EMBED}, of shape \(97, 32\)"),
        ({UP: np.ones((32, 64))}, rf"{UP} has the shape \(32, 64\), but the config calls for \(64, 32\)"),
        ({"model.layers.2.mlp.up_proj.weight": np.ones(1)}, r"does not account for: model\.layers\.2"),
        ({"model.layers.1.mlp.up_proj.bias": np.ones(64)}, r"does not account for.*up_proj\.bias"),
        ({UP + "_scale_inv": np.ones(1)}, "does not account for.*scale_inv"),
        ({UP: np.ones((64, 32), np.int8)}, f"{UP} is int8"),
        ({UP: np.ones((64, 32), jnp.float8_e4m3fn)}, f"{UP} is float8"),
        ({UP: [1.0]}, "must be an array"),
    ],
)
def test_wrong_tensors_are_named(tensors, change, cause):
    with pytest.raises(cj.CombsError, match=cause):
        cj.from_tensors(CONFIG, {name: values for name, values in (tensors | change).items() if values is not None})


@pytest.mark.parametrize("stored", [np.float32, np.float16, jnp.bfloat16])
def test_a_single_file_of_each_dtype(tmp_path, tensors, stored):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tensors = {name: values.astype(stored) for name, values in tensors.items()}
    save_file(tensors, tmp_path / WEIGHTS)
    for asked, dtype in ((None, jnp.bfloat16), ("float32", np.float32)):
        assert_holds(cj.load(tmp_path, dtype=asked), {name: values.astype(dtype) for name, values in tensors.items()})


def test_float16_is_refused_as_a_working_dtype(folder):
    with pytest.raises(cj.CombsError, match="float16 overflows"):
        cj.load(folder, dtype=jnp.float16)


def test_params_do_not_depend_on_their_files_or_arrays(folder, tensors):
    loaded, built = cj.load(folder, dtype="float32"), cj.from_tensors(CONFIG, tensors)
    for shard in SHARDS:
        with (folder / shard).open("r+b") as file:
            file.write(bytes((folder / shard).stat().st_size))
    want = {name: values.copy() for name, values in tensors.items()}
    tensors[UP][:] = 0
    assert_holds(loaded, want)
    assert_holds(built, want)


def test_files_saved_on_windows(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=1), "utf-8-sig", newline="\r\n")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 5]}\r\n', "utf-8-sig")
    assert cj.load(str(folder) + "/").info.eos_ids == (2, 5)


def only(folder, name):
    for file in (*SHARDS, INDEX):
        (folder / file).unlink()
    (folder / name).write_bytes(b"never opened")


def point_to(file):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": {EMBED: file}}))


def store_as_integers(folder):
    tensors = cj.to_tensors(tiny_params((None, None)))
    save_file(tensors | {UP: tensors[UP].astype(np.int8)}, folder / WEIGHTS)


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
DAMAGE = {
    "is cut short": lambda folder: (folder / SHARDS[1]).write_bytes((folder / SHARDS[1]).read_bytes()[:-9]),
    "00002.safetensors is cut short": lambda folder: (folder / SHARDS[1]).write_bytes(b""),
    f"has no {SHARDS[1]}": lambda folder: (folder / SHARDS[1]).unlink(),
    "stored twice": lambda folder: shutil.copy(folder / SHARDS[0], folder / SHARDS[1]),
    "Git LFS pointer": lambda folder: (folder / SHARDS[0]).write_text(LFS),
    "shards but no": lambda folder: (folder / INDEX).unlink(),
    "only pickle weights": lambda folder: only(folder, "pytorch_model.bin"),
    "has consolidated.safetensors, but": lambda folder: only(folder, "consolidated.safetensors"),
    "has no weights": lambda folder: only(folder, "README.md"),
    "outside its folder, to '../": point_to("../other.safetensors"),
    "outside its folder, to '/": lambda folder: point_to(str(folder / SHARDS[0]))(folder),
    "has no xxx": point_to("x" * 5000),
    "no weight_map": lambda folder: (folder / INDEX).write_text("{}"),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "is a LoRA adapter": lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"),
    "not valid JSON": lambda folder: (folder / "config.json").write_text('{"model_type": "llama",}'),
    "must hold a JSON object": lambda folder: (folder / "config.json").write_text("[]"),
    "as UTF-8": lambda folder: (folder / "config.json").write_text(json.dumps(CONFIG), "utf-16"),
    "is I8": store_as_integers,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_folder_names_the_cause(folder, cause):
    DAMAGE[cause](folder)
    with pytest.raises(cj.CombsError, match=cause):
        cj.load(folder)


def test_a_checkpoints_code_is_never_run(folder):
    (folder / "modeling.py").write_text("raise SystemExit")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}))
    assert cj.load(folder).spec == tiny_params((None, None)).spec


def test_sources_that_are_no_checkpoint(folder):
    for source, cause in ((folder / "absent", "does not exist"), (folder / SHARDS[0], "name the checkpoint's folder")):
        with pytest.raises(cj.CombsError, match=cause):
            cj.load(source)
