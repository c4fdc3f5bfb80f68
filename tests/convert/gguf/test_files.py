import shutil

import pytest

import combs_jax as cj
from combs_jax.convert.gguf.files import open_source
from tests.convert.gguf.support import assert_same_weights, contents, write
from tests.convert.test_sources import hub  # noqa: F401

NAMES = ["m-Q4_K_M.gguf", "m.q4_k.gguf", "m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf"]


@pytest.fixture
def repository(hub, model_file, tmp_path):  # noqa: F811
    write(tmp_path / "m-Q6_K.gguf", *contents(model_file), split_max_tensors=20)
    hub.files = dict.fromkeys(NAMES, model_file.read_bytes()) | {"config.json": b'{"model_type": "llama"}'}
    hub.files |= {f"Q6_K/{path.name}": path.read_bytes() for path in tmp_path.glob("m-Q6_K-*")}
    return hub


@pytest.mark.parametrize(
    ("source", "fetched"),
    [
        ("org/model:Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("org/model:Q4_K", ["m.q4_k.gguf"]),
        ("org/model:f16", ["m-F16.gguf"]),
        ("org/model/b-Q8_0.gguf", ["b-Q8_0.gguf"]),
        ("org/model:Q6_K", ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]),
    ],
)
def test_a_hub_name_fetches_only_its_file(source, fetched, repository, params):
    assert cj.load_tokenizer(source).eos_id == 2
    assert repository.fetched == fetched[:1]
    assert_same_weights(cj.load(source, dtype="float32"), params)
    assert repository.fetched == fetched
    repository.down = True
    assert cj.load_spec(source) == params.spec


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("org/model", "several GGUF files.*m-Q4_K_M.gguf"),
        ("org/model:Q8_0", "several GGUF files for Q8_0.*choices are a-Q8_0.gguf, b-Q8_0.gguf$"),
        ("org/model:Q2_K", "no GGUF file for Q2_K.*m-BF16.gguf"),
        ("org/model/other.gguf", "no GGUF file named other.gguf.*m-BF16.gguf"),
    ],
)
def test_an_unclear_name_lists_the_choices(source, message, repository):
    with pytest.raises(cj.CombsError, match=message):
        cj.load(source)
    assert not repository.fetched


def test_local_names(model_file, params, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a/b").mkdir(parents=True)
    for name in ("sha256-0f", "my model:é.GGUF", "a/b/m-Q8_0.gguf"):
        assert cj.load_spec(shutil.copy(model_file, name)) == params.spec
    assert open_source("a/b").name == open_source("a/b:q8_0").name == "m-Q8_0.gguf"
    for missing in ("x.gguf", "a/x.gguf", "a/b/x.gguf", tmp_path / "x.gguf"):
        with pytest.raises(cj.CombsError, match="does not exist"):
            cj.load(missing)
    (tmp_path / "a/b/model.safetensors").touch()
    assert open_source("a/b").files() == ["m-Q8_0.gguf", "model.safetensors"]
