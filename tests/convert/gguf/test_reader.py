import contextlib
import tracemalloc

import gguf
import numpy as np
import pytest

import combs_jax as cj
from combs_jax.convert import placement
from combs_jax.convert.gguf.header import Metadata, read_header
from combs_jax.convert.gguf.keys import CORRECTIONS, interpret
from combs_jax.quant import FORMATS
from tests.convert.gguf.support import assert_same_weights, contents, write

TYPES = gguf.GGMLQuantizationType
OTHER_TYPES = [kind for kind in gguf.quants._type_traits if kind.name.lower() not in FORMATS and kind != TYPES.BF16]


@pytest.fixture
def changed(model_file, tmp_path):
    """Writes the model again as another program would, with changes to its keys and tensors."""

    def rewrite(keys=None, tensors=None, **options):
        own_keys, own_tensors = contents(model_file)
        keys = own_keys | {CORRECTIONS: None} | (keys or {})
        return write(tmp_path / "changed.gguf", keys, own_tensors | (tensors or {}), **options)

    return rewrite


def test_load_needs_no_tokenizer_and_takes_sizes_from_tensors(params, model_file, changed):
    kept = ("general.architecture", "llama.attention.head_count", "llama.attention.layer_norm_rms_epsilon")
    path = changed({key: None for key in contents(model_file)[0] if key not in kept})
    assert cj.load_spec(path) == params.spec
    assert_same_weights(cj.load(path, dtype="float32"), params)


def test_fused_qkv_is_split_before_its_rows_are_restored(params, model_file, changed):
    stored, tensors = contents(model_file)[1], {}
    for suffix in ("weight", "bias"):
        names = [f"blk.0.attn_{name}.{suffix}" for name in "qkv"]
        tensors[f"blk.0.attn_qkv.{suffix}"] = np.concatenate([stored[name][0].view(np.float32) for name in names])
        tensors |= dict.fromkeys(names)
    assert_same_weights(cj.load(changed({"llama.attention.head_count_kv": None}, tensors), dtype="float32"), params)


@pytest.mark.parametrize("kind", [TYPES.F16, *OTHER_TYPES], ids=lambda kind: kind.name)
def test_every_other_type_loads_dense(kind, changed):
    stored = np.random.default_rng(0).integers(0, 60, gguf.quant_shape_to_byte_shape((32, 256), kind), np.uint8)
    tensors = {f"blk.{i}.ffn_{name}.weight": np.ones((256, 32), np.float32) for i in (0, 1) for name in ("gate", "up")}
    tensors |= {f"blk.{i}.ffn_down.weight": (stored, kind) for i in (0, 1)}
    loaded = cj.load(changed({"llama.feed_forward_length": 256}, tensors), dtype="float32", packed=True)
    np.testing.assert_array_equal(loaded.layers[1]["down"], gguf.dequantize(stored, kind))


def test_on_cpu_the_default_unpacks_where_that_fits(params, changed, monkeypatch):
    path = changed(tensors={"token_embd.weight": (gguf.quantize(np.asarray(params.embed), TYPES.Q8_0), TYPES.Q8_0)})

    def stays_packed(**options):
        return isinstance(cj.load(path, device="cpu", **options).embed, cj.Packed)

    assert not stays_packed() and stays_packed(packed=True)
    monkeypatch.setattr(placement, "DENSE_SHARE", 1e-9)
    assert stays_packed() and not stays_packed(packed=False)


def test_gemma_takes_a_pattern_of_windows_for_each_layer():
    sizes = {"vocab_size": 8, "embedding_length": 16, "feed_forward_length": 8, "block_count": 3}
    attention = {"head_count": 2, "layer_norm_rms_epsilon": 1e-6, "sliding_window_pattern": [False, True, False]}
    keys = sizes | {f"attention.{key}": value for key, value in attention.items()} | {"rope.freq_base": 1e6}

    def layers(keys):
        metadata = Metadata({"general.architecture": "gemma3"} | {f"gemma3.{key}": keys[key] for key in keys})
        return [(layer.window, layer.rope.theta) for layer in interpret(metadata, {})[0].layers]

    assert layers(keys | {"attention.sliding_window": 4}) == [(None, 1e6), (4, 1e4), (None, 1e6)]
    assert layers(keys) == [(None, 1e6)] * 3


def test_undeclared_ends_of_turn_are_stop_tokens(changed):
    assert cj.load(changed()).info == cj.ModelInfo("llama", 1, (2, 3), None, 64)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba' is unknown"),
        ({"general.type": "adapter"}, {}, "not a language model"),
        ({"llama.expert_count": 8}, {}, "mixture of experts"),
        ({"llama.rope.scaling.type": "novel"}, {}, "'novel' is not implemented"),
        ({"llama.rope.dimension_count": 8}, {}, "rotates 8"),
        ({"llama.rope.freq_base": "high"}, {}, "must be of the type float"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, {}, "lacks the key"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv"),
        ({"llama.attention.head_count_kv": 3}, {}, r"blk.0.attn_k.weight has the shape \(32, 32\).*\(48, 32\)"),
        ({"llama.block_count": 2**31 - 1}, {}, "number of layers"),
        ({"llama.block_count": 1}, {}, "do not account for, such as blk.1"),
        ({CORRECTIONS: "[1"}, {}, "damaged"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({}, {"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ({}, {"rope_freqs.weight": np.ones(3, np.float32)}, r"rope_freqs.weight, of shape \(8,\)"),
        ({}, {"output_norm.weight": np.ones(32, np.int32)}, "output_norm.weight .* is I32"),
    ],
)
def test_an_inconsistent_file_is_refused_by_its_cause(keys, tensors, message, changed):
    with pytest.raises(cj.CombsError, match=message):
        cj.load(changed(keys, tensors))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:4] + b"\1" + data[5:], "version 1"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:1000], "cut short"),
        (lambda data: data[:-40], "cut short"),
    ],
)
def test_a_cut_or_foreign_file_is_refused(damage, message, model_file, tmp_path):
    (path := tmp_path / "bad.gguf").write_bytes(damage(model_file.read_bytes()))
    for read in (cj.load, cj.load_spec):
        with pytest.raises(cj.CombsError, match=message):
            read(path)


def test_a_length_within_a_huge_file_is_not_trusted_either(model_file, tmp_path):
    with (path := tmp_path / "huge.gguf").open("wb") as file:
        file.write(model_file.read_bytes()[:24] + (2**28).to_bytes(8, "little"))
        file.truncate(2**29)
    with pytest.raises(cj.CombsError, match="limit of 128 MiB"):
        cj.load_spec(path)


def test_mutated_headers_load_or_are_refused_in_little_memory(model_file, tmp_path):
    original, rng, path = model_file.read_bytes(), np.random.default_rng(0), tmp_path / "mutant.gguf"
    end = min(entry.offset for entry in read_header(model_file)[1].values())
    words = [n.to_bytes(size, "little") for size in (4, 8) for n in (0, 1, 8, 9, 2**21, 2**31, 256**size - 1)]
    places = np.r_[0:900, end - 2200 : end, rng.integers(0, end, 500)]  # mostly the keys and the table of tensors
    loaded = 0
    tracemalloc.start()
    try:
        for _ in range(250):
            data, at = bytearray(original), rng.choice(places)
            patch = words[rng.integers(len(words))] if rng.random() < 0.5 else rng.bytes(1)
            data[at : at + len(patch)] = patch
            path.write_bytes(data[: rng.integers(end)] if rng.random() < 0.05 else data)
            with contextlib.suppress(cj.CombsError):
                cj.load_tokenizer(path).encode("the dog")
            with contextlib.suppress(cj.CombsError):
                loaded += cj.load_spec(path).vocab_size > 0
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    assert 0 < loaded < 100


def test_split_files_load_from_any_part_and_must_be_whole(params, changed, tmp_path):
    changed(split_max_tensors=12, small_first_shard=True)
    first, second, third, last = sorted(tmp_path.glob("changed-*"))
    for source in (first, third, tmp_path):
        assert_same_weights(cj.load(source, dtype="float32"), params)
    with pytest.raises(cj.CombsError, match="keep their own names"):
        cj.load(first.rename(tmp_path / "renamed.gguf"))
    (tmp_path / "renamed.gguf").rename(first)
    last.write_bytes(second.read_bytes())
    with pytest.raises(cj.CombsError, match="not part 4"):
        cj.load(first)
    third.unlink()
    with pytest.raises(cj.CombsError, match=f"has no {third.name}"):
        cj.load(first)
    assert cj.load_tokenizer(first).eos_id == 2
