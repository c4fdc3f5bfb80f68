import json

import combs_jax as cj
from combs_jax.cli.main import main
from combs_jax.convert.hf_export import write_hf
from combs_jax.weights import format_bytes, nbytes
from tests.support import tiny_params


def test_the_figures_are_those_of_real_arrays(tmp_path, capsys):
    params = tiny_params()
    write_hf(params, tmp_path)
    (tmp_path / "model.safetensors").unlink()  # never read
    assert main(["info", str(tmp_path), "--dtype", "float32", "--batch", "3", "--max-len", "500"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["parameters"] == f"{sum(weight.size for weight in params.named().values()):,}"
    assert rows["weights"] == f"{format_bytes(nbytes(params))} as float32"
    assert rows["cache"].startswith(f"{format_bytes(nbytes(cj.init_cache(params, 3, 500)))} as float32 for 3 x 500")
    assert "window=8" in rows["layers"]


def test_a_lone_config_of_a_large_model(tmp_path, capsys):
    (tmp_path / "llama.json").write_text(json.dumps({"model_type": "llama"}))  # the defaults are Llama 7B's
    assert main(["info", str(tmp_path / "llama.json")]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("6,738,415,616", "13.48 GB as bfloat16", "1 x 2,048 tokens"))
    assert main(["info", str(tmp_path / "llama.json"), "--batch", "0"]) == 1
    assert main(["info", str(tmp_path / "llama.json"), "--mesh", "data=4,model=32", "--batch", "4"]) == 0
    assert "421.67 MB of weights" in capsys.readouterr().out  # a 32nd of the matrices, and all the norms


def test_a_quantized_gguf_file_counts_as_packed(tmp_path, capsys):
    packed = cj.quantize(tiny_params((None,), num_heads=4), "q8_0")
    cj.save(packed, tmp_path / "model.gguf", format="gguf")
    assert main(["info", str(tmp_path / "model.gguf"), "--dtype", "float32"]) == 0
    assert f"{format_bytes(nbytes(packed))} packed as q8_0" in capsys.readouterr().out
