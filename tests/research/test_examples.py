import json
import re
import runpy
from pathlib import Path

import pytest
import safetensors.numpy
import tokenizers

import combs_jax as cj
from combs_jax.research import lora_factors
from tests.support import tiny_params

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = "? The capital of France Italy is the city Paris Rome ocean sea waves whales work Zembla river coin ."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": 96, **sizes, **counts}))
    safetensors.numpy.save_file(cj.to_tensors(tiny_params()), folder / "model.safetensors")
    words = [*WORDS.split(), *(f"w{i}" for i in range(97))][:97]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def run(model, monkeypatch, capsys):
    monkeypatch.setenv("MPLBACKEND", "agg")

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, str(model), *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__"), capsys.readouterr().out

    return run


def test_logit_lens(run, tmp_path):
    pytest.importorskip("matplotlib")
    names, _ = run("logit_lens.py", "--plot", tmp_path / "lens.png")
    assert (tmp_path / "lens.png").read_bytes().startswith(b"\x89PNG")
    assert names["best"][-1].tolist() == cj.forward(names["params"], [names["tokens"]])[0][0].argmax(-1).tolist()


def test_activation_patching(run, tmp_path):
    pytest.importorskip("matplotlib")
    names, _ = run("activation_patching.py", "--plot", tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    assert names["recovered"][-1] == pytest.approx([0] * 7 + [1], abs=0.1)  # the last layer acts on its own token alone


def test_steering(run):
    _, printed = run("steering.py", "--strengths", 0, 4)
    plain, steered = (line.partition(": ")[2] for line in printed.splitlines())
    assert plain != steered


def test_lora(run, tmp_path):
    names, printed = run("lora.py", "--out", tmp_path / "adapter")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < 0.9 * losses[0]
    assert lora_factors(cj.load_lora(tiny_params(), tmp_path / "adapter")).keys() == names["factors"].keys()


def test_sharded_evaluation(run):
    names, printed = run("sharded_evaluation.py")
    alone = cj.score(cj.load(names["args"].model), names["pairs"], tokenizer=names["tokenizer"])
    assert [one.logprob for one in names["scores"]] == pytest.approx([one.logprob for one in alone], rel=0.05)
    assert "on each device" in printed
