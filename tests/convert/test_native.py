import json
import logging
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import combs_jax as cj
from combs_jax.convert import native, orbax_store
from combs_jax.params import ModelInfo, Params, weight_table
from combs_jax.quant.random import random_packed
from combs_jax.research import remat
from combs_jax.weights import LowRank
from tests.convert.gguf.support import assert_same_weights, tiny_tokenizer
from tests.convert.test_sources import hub  # noqa: F401
from tests.support import assert_close, from_hf, hf_logits, random_tokens, tiny_hf, tiny_params

VERSION_1 = Path(__file__).parent / "saved_v1"  # never write it again: it stands for users' checkpoints


def assert_identical(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)  # with the spec, info, kinds and scales
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.dtype, a.shape, np.asarray(a).tobytes()) == (b.dtype, b.shape, np.asarray(b).tobytes())


@pytest.fixture(scope="module")
def mixed():
    """Every form of weight, with values that only a bit-exact copy keeps."""
    params = tiny_params((8,), "bfloat16", info=ModelInfo("llama", 1, (2, 3), 0, 512), biases=("q",), head="tied")
    layer, packed = params.layers[0], cj.quantize(params, "q5_1").layers[0]
    a, b = (jax.device_put(np.random.default_rng(0).normal(size=shape).astype("f")) for shape in ((2, 32), (64, 2)))
    odd = jax.device_put(np.resize(np.array([-0.0, np.nan, np.inf, 6e-8], np.float16), 48))
    changed = {"gate": LowRank(layer["gate"], a, b, 0.1), "up": LowRank(packed["up"], a, b, 2.0), "q_bias": odd}
    changed |= {"down": packed["down"], "k": jax.device_put(np.zeros((16, 32), np.float32))}
    return remat(params.with_weights({f"layers.0.{name}": weight for name, weight in changed.items()}))


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "old")


def test_a_round_trip_in_several_parts_is_bit_exact_and_quiet(mixed, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(native, "PART_BYTES", 10_000)
    monkeypatch.setattr(orbax_store, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(logging.root, "handlers", [])
    cj.save(mixed, path := tmp_path / "é %20#" / "model", tokenizer=tiny_tokenizer())
    assert len(list(path.glob("weights-*"))) > 2
    assert_identical(cj.load(path), mixed)
    assert (
        cj.load_spec(path) == mixed.spec and cj.load_tokenizer(path).chat_templates == tiny_tokenizer().chat_templates
    )
    assert capfd.readouterr() == ("", "") and not logging.root.handlers
    assert not any(bytes(tmp_path) in file.read_bytes() for file in path.rglob("*") if file.is_file())


def test_k_quants_round_trip(tmp_path):
    spec = cj.ArchSpec(8, 256, 8, 1, 1, 8, (cj.LayerSpec(None),), head="tied")
    packed = {"embed": "q6_k", "layers.0.q": "q4_k"}
    weights = {path: np.ones(leaf.shape, np.float32) for path, leaf in weight_table(spec).items()}
    weights |= {path: random_packed(jax.random.key(0), 0, kind, (8, 256)) for path, kind in packed.items()}
    cj.save(params := Params.from_named(spec, ModelInfo(), weights), tmp_path)
    assert_identical(cj.load(tmp_path), params)


def test_dtype_packed_and_device_apply_when_given(mixed, tmp_path):
    cj.save(mixed, tmp_path)
    assert_identical(cj.load(tmp_path, packed=False), cj.dequantize(mixed))
    narrow = cj.load(tmp_path, dtype="bfloat16", device=(device := jax.devices("cpu")[1]))
    layer = narrow.layers[0]
    assert (layer["k"].dtype, layer["up"].a.dtype, layer["down"].kind) == ("bfloat16", "float32", "q5_1")
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(narrow))
    with pytest.raises(cj.CombsError, match="do not apply"):
        cj.load(tmp_path, tie_embeddings=False)


@pytest.mark.parametrize("format", ["orbax", "hf", "gguf"])
def test_sharded_params_save_as_whole_ones(format, tmp_path):
    params = tiny_params((None,))
    params = params.with_weights({"layers.0.down": cj.quantize(params, "q8_0").layers[0]["down"]})
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])
    columns = {name: params.named()[name] for name in ("embed", "layers.0.down")}
    sharded = params.with_weights(jax.device_put(columns, NamedSharding(mesh, PartitionSpec(None, "model"))))
    cj.save(sharded, tmp_path / "model", format=format)
    assert_same_weights(cj.load(tmp_path / "model", dtype="float32", packed=False), cj.dequantize(params))


def test_a_full_disk_leaves_the_old_checkpoint(old, monkeypatch):
    usage = shutil.disk_usage(old)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(cj.CombsError, match="disk is full"):
        cj.save(tiny_params((None,)), old, overwrite=True)
    assert_identical(cj.load(old), cj.load(VERSION_1))
    assert list(old.parent.iterdir()) == [old]


def test_orbax_itself_restores_a_part(tmp_path):
    import orbax.checkpoint as ocp

    cj.save(params := tiny_params((None,)), tmp_path)
    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "weights-00001")
    assert jax.tree.all(jax.tree.map(np.array_equal, restored, params.named()))


def test_transformers_loads_the_hf_format(tmp_path):
    model, tokens = tiny_hf(), random_tokens((1, 8))
    cj.save(params := from_hf(model), tmp_path, format="hf")
    assert_identical(cj.load(tmp_path, dtype="float32"), params)
    again = type(model).from_pretrained(tmp_path, attn_implementation="eager")
    np.testing.assert_array_equal(hf_logits(again, tokens), hf_logits(model, tokens))


def test_version_1_still_opens():
    """The expected logits are those that transformers gave for the same weights, unpacked and merged."""
    params, expected = cj.load(VERSION_1), json.loads(VERSION_1.with_suffix(".json").read_text())
    layer = params.layers[0]
    assert (params.embed.kind, layer["up"].base.kind, layer["o"].dtype) == ("q8_0", "q4_1", "bfloat16")
    assert params.info == ModelInfo("llama", 1, (2,), 0, 512)
    assert_close(cj.forward(cj.load(VERSION_1, dtype="float32"), expected["tokens"])[0], expected["logits"])


def test_a_saved_folder_on_the_hub(hub, monkeypatch):  # noqa: F811
    files = [path for path in VERSION_1.rglob("*") if path.is_file()]
    hub.files = {path.relative_to(VERSION_1).as_posix(): path.read_bytes() for path in files}
    assert cj.load_spec("org/model") == cj.load_spec(VERSION_1) and hub.fetched == [native.MANIFEST]
    assert_identical(cj.load("org/model"), cj.load(VERSION_1))


@pytest.mark.parametrize("read", [cj.load, cj.load_spec, cj.load_tokenizer])
def test_a_newer_version_is_refused(read, old):
    (old / native.MANIFEST).write_text('{"version": 2}')
    with pytest.raises(cj.CombsError, match=r"version 2.*upgrade"):
        read(old)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest["arrays"].pop("embed"), "damaged.*embed"),
        (lambda manifest: manifest["model"].update(vocab_size=9), "spec calls for"),
        (lambda manifest: manifest["arrays"]["final_norm"].update(type="q8_0"), "cannot be q8_0"),
        (lambda manifest: manifest["arrays"]["layers.0.o"].update(type="float16"), "damaged at layers.0.o"),
        (lambda manifest: manifest["lora_scales"].clear(), "lora_a"),
        (lambda manifest: manifest["files"].append("../other"), "outside"),
    ],
)
def test_a_damaged_manifest_is_named(change, message, old):
    change(manifest := json.loads((old / native.MANIFEST).read_text()))
    (old / native.MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(cj.CombsError, match=message):
        cj.load(old)


def test_a_cut_or_missing_file_is_named(old):
    (data,) = old.glob("*/d/*")
    for content, message in ((data.read_bytes()[:100], "cut short"), (b"version https://git-lfs.", "git lfs pull")):
        data.write_bytes(content)
        with pytest.raises(cj.CombsError, match=message):
            cj.load(old)
    data.unlink()
    with pytest.raises(cj.CombsError, match=data.name):
        cj.load(old)
