import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import combs_jax as cj
from combs_jax.cli.main import main
from tests.evaluation.support import tiny_tokenizer, write_checkpoint

TASK = """
task: sums
custom_dataset: !function rows.load
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: ["4", "5"]
doc_to_target: 0
metric_list: [{metric: acc}]
"""
ROWS = """
import datasets

def load(**_):
    print("a task may print")
    return {"test": datasets.Dataset.from_list([{"question": "two and two:"}, {"question": "x" * 200}])}
"""
WITHOUT_TORCH = """
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in ("torch", "transformers") else find(name, *rest)
import combs_jax.__main__
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "input"


def test_a_mesh_gives_the_same_scores(model, file, capsys):
    file.write_text("[[4, 5], [6]]")
    command, scores = ["score", model, str(file), "--dtype", "float32", "--json"], []
    for options in ([], ["--mesh", f"data={min(jax.device_count(), 2)}"]):
        assert main([*command, *options]) == 0
        scores.append(float(re.search(r'"logprob": ([^,]+)', capsys.readouterr().out)[1]))
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    assert main([*command, "--mesh", "model=64"]) == 1
    assert "needs 64 devices" in capsys.readouterr().err


def test_score_reads_lines_as_people_save_them(model, file, capsys):
    lines = ['{"id": 7, "context": "the cat", "continuation": " sat"}', "", " ", "[[4, 5], [6]]", ""]
    file.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    want = cj.score(cj.load(model), [("the cat", " sat"), ([4, 5], [6])], tokenizer=tiny_tokenizer())
    assert main(["score", model, str(file), "--json"]) == 0
    got = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["logprob"] for line in got] == [result.logprob for result in want]
    assert got[0]["id"] == 7 and got[1]["token_logprobs"] == want[1].token_logprobs
    assert main(["score", model, str(file)]) == 0
    _, _, second, summary = capsys.readouterr().out.splitlines()
    assert second.split()[:3] == ["4", f"{want[1].logprob:.4f}", "1"]
    assert "pairs: 2; scored tokens: 5" in summary


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'context': 'a'}", "not valid JSON"),
        ("[", "not valid JSON (Expecting value); put one value on each line, with no array around them"),
        ('{"context": "a"}', 'there is no "continuation"'),
        ('"text"', 'there is no "context"'),
        ('{"context": "a", "continuation": 4}', '"continuation" must be a string'),
        ('[[true], "a"]', '"context" must be a string'),
        ('["\\ud800", "a"]', '"context" is not valid Unicode'),
    ],
)
def test_a_bad_line_is_reported_before_the_model_is_looked_for(line, message, file, capsys):
    file.write_text(f'["a", "b"]\n\n{line}\n')
    assert main(["score", "./absent", str(file)]) == 1
    assert f"line 3: {message}" in capsys.readouterr().err


@pytest.mark.parametrize("pair", [["x" * 200, "y"], [[4], [97]], [[4], [10**30]]])
def test_a_line_that_does_not_fit_the_model_is_reported_by_number(pair, model, file, capsys):
    file.write_text(f'["a", "b"]\n\n{json.dumps(pair)}\n')
    assert main(["score", model, str(file)]) == 1
    output = capsys.readouterr()
    assert f"line 3 of {file}" in output.err and not output.out


@pytest.mark.parametrize("command", ["score", "perplexity"])
def test_an_empty_file_is_refused(command, file, capsys):
    file.write_text("")
    assert main([command, "./absent", str(file)]) == 1
    assert str(file) in capsys.readouterr().err


def test_perplexity(model, file, tmp_path, capsys):
    text, reference = "the cat sat\non a mat\n", write_checkpoint(tmp_path / "reference", seed=1)
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    want = cj.compare(cj.load(reference), cj.load(model), text, tokenizer=tiny_tokenizer(), window=8, stride=4)
    command = ["perplexity", model, str(file), "--window", "8", "--stride", "4"]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bits_per_byte"] == pytest.approx(want.other.bits_per_byte)
    assert main([*command, "--reference", reference, "--json"]) == 0
    got = json.loads(capsys.readouterr().out)
    assert (got["kl_divergence"], got["reference"]["per_word"]) == (want.kl_divergence, want.reference.per_word)
    assert main([*command, "--reference", reference]) == 0
    assert f"{want.other.per_token:.6g} (reference: {want.reference.per_token:.6g})" in capsys.readouterr().out


@pytest.fixture
def task(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it takes seconds to list packages
    (tmp_path / "rows.py").write_text(ROWS)
    (tmp_path / "sums.yaml").write_text(TASK)
    return tmp_path / "sums.yaml"


def test_eval_needs_no_torch_and_reports_truncation(model, task):
    options = ["--include-path", str(task.parent), "--tasks", "sums", "--log-samples"]
    command = [sys.executable, "-c", WITHOUT_TORCH, "eval", model, *options]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(cj.__file__).parents[1])
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    want = cj.score(cj.load(model), [("two and two:", " 4"), ("two and two:", " 5")], tokenizer=tiny_tokenizer())
    got = [logprob for logprob, _ in results["samples"]["sums"][0]["filtered_resps"]]
    assert got == pytest.approx([result.logprob for result in want], rel=0.02)
    assert results["config"]["truncated_requests"] == 2


def test_eval_prints_a_table_and_suggests_task_names(model, task, capsys):
    command = ["eval", model, "--include-path", str(task.parent), "--limit", "1", "--apply-chat-template", "--tasks"]
    assert main([*command, str(task)]) == 0
    output = capsys.readouterr().out
    assert "|sums" in output and "requests truncated to 128 tokens: 0" in output
    assert main([*command, "sums,summs"]) == 1
    assert "there is no task or task file 'summs'; did you mean sums" in capsys.readouterr().err
