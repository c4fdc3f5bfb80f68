import errno
import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import combs_jax as cj
from combs_jax.research import lora_factors, with_factors
from tests.support import assert_close, from_hf, hf_logits, random_tokens, relative_error, tiny_hf, tiny_params

KEY, TOKENS = jax.random.key(0), random_tokens((1, 16))


def trained(params):
    rng = np.random.default_rng(0)
    factors = jax.tree.map(lambda f: rng.normal(0, 0.2, f.shape).astype(np.float32), lora_factors(params))
    return with_factors(params, jax.device_put(factors))


def logits(params):
    return cj.forward(params, TOKENS)[0]


@pytest.fixture
def folder(tmp_path):
    cj.save_lora(trained(cj.add_lora(tiny_params(), KEY, targets="q")), tmp_path / "adapter")
    return tmp_path / "adapter"


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_new_adapter_changes_nothing_and_merging_keeps_a_trained_one():
    base = cj.quantize(tiny_params(), "q8_0")
    params = cj.add_lora(base, KEY, targets=["q", "layers.1.down"])
    assert list(lora_factors(params)) == ["layers.0.q", "layers.1.q", "layers.1.down"]
    assert_close(logits(params), logits(cj.dequantize(base)))
    assert relative_error(logits(trained(params)), logits(params)) > 0.05
    assert_close(logits(cj.dequantize(cj.merge_lora(trained(params)))), logits(trained(params)))


def test_factors_are_float32_over_bfloat16():
    params = cj.add_lora(tiny_params(dtype="bfloat16"), KEY, targets="q")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(lora_factors(params))} == {"float32"}
    assert cj.merge_lora(params).layers[0]["q"].dtype.name == "bfloat16"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 3}}),
        ("phi3", {}),
    ],
)
def test_adapters_from_peft_give_its_logits_and_go_back(tmp_path, family, options):
    peft = pytest.importorskip("peft")
    base = from_hf(tiny_hf(family))
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(tiny_hf(family), config)
    model.save_pretrained(tmp_path / "theirs")
    params, want = cj.load_lora(base, tmp_path / "theirs"), hf_logits(model, TOKENS)
    assert relative_error(hf_logits(tiny_hf(family), TOKENS), want) > 0.05
    assert_close(logits(params), want)
    cj.save_lora(params, tmp_path / "ours")
    assert json.loads((tmp_path / "ours/adapter_config.json").read_text())["r"] == 4
    assert_close(hf_logits(peft.PeftModel.from_pretrained(tiny_hf(family), tmp_path / "ours"), TOKENS), want)


def test_separate_adapters_fuse_for_phi(tmp_path):
    peft = pytest.importorskip("peft")
    params = cj.add_lora(from_hf(tiny_hf("phi3")), KEY, rank=2, alpha=5, targets=["q", "layers.1.up"])
    params = trained(cj.add_lora(params, KEY, rank=3, targets="layers.0.v"))
    cj.save_lora(params, tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(tiny_hf("phi3"), tmp_path / "adapter")
    assert_close(hf_logits(model, TOKENS), logits(params))


def test_a_round_trip_is_exact_and_never_overwrites_unasked(folder):
    params = cj.load_lora(tiny_params(), folder)
    want = trained(cj.add_lora(tiny_params(), KEY, targets="q"))
    assert jax.tree.all(jax.tree.map(np.array_equal, params, want))
    with pytest.raises(cj.CombsError, match="overwrite"):
        cj.save_lora(params, folder)
    cj.save_lora(cj.add_lora(tiny_params(), KEY, targets="layers.1.q"), folder, overwrite=True)
    assert list(lora_factors(cj.load_lora(tiny_params(), folder))) == ["layers.1.q"]
    (folder / "notes.txt").write_text("mine")
    for path in (folder, folder / "notes.txt"):
        with pytest.raises(cj.CombsError, match=r"never replaced|cannot write"):
            cj.save_lora(params, path, overwrite=True)
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_failed_save_leaves_the_old_adapter(folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {file: file.read_bytes() for file in folder.iterdir()}
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(cj.CombsError, match="No space left"):
        cj.save_lora(cj.add_lora(tiny_params(), KEY, targets="q"), folder, overwrite=True)
    assert {file: file.read_bytes() for file in folder.parent.rglob("*") if file != folder} == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"some_new_variant": {"size": 1}}, "some_new_variant"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"r": 4}, r"call for \(4, 32\)"),
        ({"lora_alpha": "8"}, "alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, "regular expressions"),
    ],
)
def test_what_is_not_implemented_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(cj.CombsError, match=message):
        cj.load_lora(tiny_params(), folder)


def test_files_that_do_not_fit_are_refused(folder):
    with pytest.raises(cj.CombsError, match="no LoRA factor"):
        cj.load_lora(tiny_params((None,)), folder)
    with pytest.raises(cj.CombsError, match="another model"):
        cj.load_lora(tiny_params(hidden_size=16), folder)
    file = folder / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file({name: value for name, value in tensors.items() if "lora_A" in name}, file)
    with pytest.raises(cj.CombsError, match=r"lacks the tensor .*lora_B"):
        cj.load_lora(tiny_params(), folder)
    file.rename(folder / "adapter_model.bin")
    with pytest.raises(cj.CombsError, match="pickle"):
        cj.load_lora(tiny_params(), folder)


def test_bad_arguments_are_refused():
    params = cj.add_lora(tiny_params(), KEY, targets="q")
    for call, message in [
        (lambda: cj.add_lora(params, KEY, targets="q_proj"), r"no LoRA target 'q_proj'.*layers\.\*\.q"),
        (lambda: cj.add_lora(params, KEY, targets="q"), "already"),
        (lambda: cj.add_lora(params, KEY, targets=[]), "empty"),
        (lambda: cj.add_lora(params, KEY, rank=0), "rank"),
        (lambda: cj.add_lora(params, 0), "random key"),
        (lambda: cj.merge_lora(tiny_params()), "no LoRA adapter"),
        (lambda: with_factors(params, {"layers.0.q": {"a": np.zeros((1, 2))}}), "do not fit"),
    ]:
        with pytest.raises(cj.CombsError, match=message):
            call()
