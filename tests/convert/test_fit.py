import dataclasses
import json
import types

import jax
import pytest

import combs_jax as cj
from combs_jax import memory
from combs_jax.convert import fit, placement
from combs_jax.weights import nbytes
from tests.convert.test_sources import hub  # noqa: F401
from tests.support import tiny_params

LLAMA_8B = cj.ArchSpec(128256, 4096, 14336, 32, 8, 128, (cj.LayerSpec(cj.Rope(5e5, 128)),) * 32)


def gpu(limit, used=0):
    stats = {"bytes_limit": limit, "bytes_in_use": used} if limit else None
    return types.SimpleNamespace(platform="gpu", device_kind="a GPU", memory_stats=lambda: stats)


@pytest.mark.parametrize("format", ["orbax", "hf", "gguf"])
def test_the_refusal_is_exact_and_reads_no_weight(format, tmp_path, monkeypatch):
    params = tiny_params((None,))
    cj.save(params, path := tmp_path / "model", format=format)
    monkeypatch.setattr(memory, "most_bytes", lambda device: nbytes(params))
    assert nbytes(cj.load(path, dtype="float32")) == nbytes(params)
    monkeypatch.setattr(memory, "most_bytes", lambda device: nbytes(params) - 1)
    monkeypatch.delattr(placement, "_place")
    with pytest.raises(cj.CombsError, match=r'need 66\.2 kB, and 66\.2 kB is free.*dtype="bfloat16" \(33\.1 kB\)'):
        cj.load(path, dtype="float32")


def test_a_config_that_is_too_large_costs_no_download(hub):  # noqa: F811
    sizes = {"hidden_size": 2**17, "intermediate_size": 2**19, "num_hidden_layers": 2}
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | sizes).encode()
    with pytest.raises(cj.CombsError, match="does not fit"):
        cj.load("org/model")
    assert "model.safetensors" not in hub.fetched


def test_only_ways_out_that_would_fit_are_offered():
    needed = fit.model_bytes(LLAMA_8B, "bfloat16")
    for device, offered, absent in [
        (gpu(6e9), r"16\.06 GB, and 6\.00 GB is free.*Q4_K_M GGUF file \(5\.0\d GB\).*at least 3", "Q8_0"),
        (gpu(14e9), "Q8_0.*MEM_FRACTION", "bfloat16"),
        (gpu(20e9, 17e9), r"earlier model, that hold 17\.00 GB", "GGUF"),
    ]:
        with pytest.raises(cj.CombsError, match=offered) as refusal:
            fit.check_room(LLAMA_8B, needed, device)
        assert absent not in str(refusal.value)
    fit.check_room(LLAMA_8B, needed, gpu(needed))
    fit.check_room(LLAMA_8B, 10**13, gpu(None))  # an allocator that tells nothing


def test_a_cache_or_random_weights_that_cannot_fit_are_refused():
    with pytest.raises(cj.CombsError, match=r"this cache would take .* Lower batch or max_len"):
        cj.init_cache(tiny_params(), 2**20, 2**20)
    with pytest.raises(cj.CombsError, match="these weights would take"):
        cj.init_params(dataclasses.replace(LLAMA_8B, vocab_size=2**22, hidden_size=2**17), jax.random.key(0))
