import jax
import numpy as np
import pytest

import combs_jax as cj
from combs_jax import memory
from combs_jax.convert import placement
from combs_jax.convert.config_export import export_config
from combs_jax.quantization import random_quantized
from combs_jax.sharding.weights import device_bytes
from combs_jax.weights import nbytes
from tests.sharding.support import mesh, model
from tests.support import assert_close


def assert_same(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(("format", "kind"), [("orbax", "q5_1"), ("hf", None), ("gguf", "q8_0")])
def test_a_checkpoint_opens_bit_for_bit_on_another_mesh(format, kind, tmp_path):
    params = model(windows=(None,))
    params = cj.quantize(params, kind) if kind else params
    cj.save(cj.shard(params, mesh(data=2, model=4)), tmp_path / "model", format=format)
    other = mesh("Auto", model=2)
    assert_same(cj.load(tmp_path / "model", dtype="float32", packed=True, mesh=other), cj.shard(params, other))


@pytest.mark.parametrize("packed", [True, False])
def test_k_quants_are_cut_between_blocks_only_while_packed(packed, tmp_path):
    spec = cj.ArchSpec(64, 256, 512, 4, 4, 64, (cj.LayerSpec(cj.Rope(1e4, 64)),))
    cj.save(random_quantized(spec, jax.random.key(0), "q4_k", "float32"), tmp_path / "model")
    loaded = cj.load(tmp_path / "model", packed=packed, mesh=mesh(model=2))
    assert_same(loaded, cj.shard(cj.load(tmp_path / "model", packed=packed), mesh(model=2)))
    o, down = (jax.tree.leaves(loaded.layers[0][name])[0].sharding.spec for name in ("o", "down"))
    assert (o, down) == (jax.P("model") if packed else jax.P(None, "model"), jax.P(None, "model"))


def test_each_device_is_sent_its_own_part_alone(monkeypatch):
    params, devices, sent, place = model(), mesh(model=4), [], placement._place
    monkeypatch.setattr(placement, "_place", lambda *args: sent.append(place(*args)) or sent[-1])
    loaded = cj.from_tensors(export_config(params.spec, params.info)[1], cj.to_tensors(params), mesh=devices)
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(loaded))
    assert nbytes(sent) / 4 == held == device_bytes(params.spec, params.named(), devices) < 0.26 * nbytes(params)


@pytest.mark.parametrize("sizes", [{"model": 8}, {"data": 1}])
def test_params_move_between_meshes(sizes):
    moved = cj.shard(cj.shard(model(), mesh(data=2, model=4)), mesh("Auto", **sizes))
    assert_close(cj.forward(moved, [[3]])[0], cj.forward(model(), [[3]])[0])


def test_transformations_keep_the_weights_split():
    def transformed(params):
        packed = cj.add_lora(cj.quantize(params, "q8_0"), jax.random.key(0), targets=["q", "down"])
        return packed, cj.dequantize(packed), cj.merge_lora(packed)

    params, devices = model(windows=(None,)), mesh(data=2, model=4)
    for got, want in zip(transformed(cj.shard(params, devices)), transformed(params), strict=True):
        assert_same(got, cj.shard(want, devices))


def test_the_refusal_counts_what_the_mesh_holds(tmp_path, monkeypatch):
    cj.save(params := model(), tmp_path / "model")
    monkeypatch.setattr(memory, "most_bytes", lambda device: 1.5 * nbytes(params))
    cj.load(tmp_path / "model", mesh=mesh(model=4))
    with pytest.raises(cj.CombsError, match="on this mesh"):  # simulated devices share the host's memory
        cj.load(tmp_path / "model", mesh=mesh(data=2, model=4))


def test_bad_meshes_are_named():
    with pytest.raises(cj.CombsError, match="'data', 'model' or both"):
        cj.shard(model(), mesh(x=2))
    with pytest.raises(cj.CombsError, match="not a tuple"):
        cj.load("anything", mesh=(2, 4))
    with pytest.raises(cj.CombsError, match="not both"):
        cj.load("anything", mesh=mesh(data=2), device="cpu")
