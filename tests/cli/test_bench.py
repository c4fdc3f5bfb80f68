import json

from combs_jax.cli.main import main

CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def test_a_config_file_is_timed_with_random_packed_weights(tmp_path, capsys):
    (config := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    sizes = ["--context", "8", "--steps", "4", "--prefill", "16", "--repeats", "1"]
    assert main(["bench", str(config), "--quant", "q8_0", "--json", *sizes]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["work"] for row in rows] == ["decode, batch 1", "prefill, 16"]
    assert all(row["tokens_per_second"] > 0 for row in rows)


def test_a_bad_size_is_refused_before_loading(capsys):
    assert main(["bench", "missing.json", "--batch", "0"]) == 1
    assert "--batch must be a whole number" in capsys.readouterr().err
