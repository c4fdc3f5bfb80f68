import jax
import pytest

import combs_jax as cj
from combs_jax.cli import main as entry
from tests.convert.gguf.support import VOCAB, assert_same_weights, contents, tiny_tokenizer
from tests.support import tiny_params


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: entry.main(["convert", *line.split()])


def test_from_safetensors_to_gguf_and_on(convert, tmp_path, capsys):
    params = tiny_params((None,), vocab_size=VOCAB, head="tied")
    cj.save(params, folder := tmp_path / "hf", format="hf")
    assert convert("hf bare.gguf --dtype bfloat16") == 0
    assert "has no tokenizer" in capsys.readouterr().err
    tiny_tokenizer().backend.save(str(folder / "tokenizer.json"))

    assert convert("hf f32.gguf") == 0
    assert_same_weights(cj.load("f32.gguf", dtype="float32"), params)
    assert cj.load_tokenizer("f32.gguf").encode("the lazy dog") == tiny_tokenizer().encode("the lazy dog")
    assert convert("f32.gguf q8.gguf --quantize Q8_0") == convert("q8.gguf copy.gguf") == 0
    assert convert("q8.gguf dense.gguf --dtype float32 --no-tokenizer") == 0
    stored = {path.stem: contents(path)[1]["token_embd.weight"][1].name for path in tmp_path.glob("*.gguf")}
    assert stored == {"bare": "BF16", "f32": "F32", "q8": "Q8_0", "copy": "Q8_0", "dense": "F32"}
    assert (tmp_path / "copy.gguf").read_bytes() == (tmp_path / "q8.gguf").read_bytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tour_of_the_formats_changes_nothing(dtype, convert):
    params = tiny_params((None,), dtype, vocab_size=VOCAB, head="tied")
    cj.save(params, "0", tokenizer=tiny_tokenizer())
    for number, format in enumerate(["hf", "gguf", "orbax", "gguf", "hf", "orbax"]):
        assert convert(f"{number} {number + 1} --format {format}") == 0
    assert_same_weights(cj.load("6"), params)
    chat = [{"role": "user", "content": "the lazy dog"}]
    assert cj.load_spec("6") == params.spec and cj.load_tokenizer("6").chat(chat) == tiny_tokenizer().chat(chat)


def test_float16_and_packed_weights_are_not_rounded(convert, capsys):
    params = tiny_params((None,), "float16", vocab_size=VOCAB, head="tied")
    cj.save(params, "half", format="hf")
    assert convert("half wide") == 0 and "float32" in capsys.readouterr().err
    assert_same_weights(cj.load("wide"), jax.tree.map(lambda w: w.astype("float32"), params))

    cj.save(cj.quantize(tiny_params((None,), "bfloat16", vocab_size=VOCAB, head="tied"), "q8_0"), "q8")
    assert convert("q8 unpacked --format hf") == 0
    assert_same_weights(cj.load("unpacked", dtype="float32"), cj.load("q8", dtype="float32", packed=False))
    assert convert("half no --format hf --quantize q8_0") == 1


def test_the_output_is_checked_before_the_source_is_read(convert, tmp_path, capsys):
    (tmp_path / "old.gguf").write_text("old")
    assert convert("missing old.gguf") == 1
    assert "--overwrite" in capsys.readouterr().err and (tmp_path / "old.gguf").read_text() == "old"
