"""The `generate` and `chat` commands."""

import io
import json

import pytest

import combs_jax as cj
from combs_jax.cli import answers, chat, generate, main
from tests.generation.support import fix_plan, letter_tokenizer, prefilled, watch
from tests.support import tiny_params

RECORDS = [
    "one",
    {"id": "é", "prompt": "two", "max_new_tokens": 20.0},
    {"messages": [{"role": "user", "content": "one"}]},
    {"prompt": [5, 6], "max_new_tokens": 0},
    "five",
]


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command on a tiny model, and gives its exit code, output and errors."""
    for command in (generate, chat):
        monkeypatch.setattr(command, "load_model", lambda _: (tiny_params(), letter_tokenizer()))

    def run(command, *arguments):
        return main.main([command, "tiny", *map(str, arguments), "--max-new-tokens", "6"]), *capsys.readouterr()

    return run


@pytest.fixture
def batch(run, tmp_path, monkeypatch):
    fix_plan(monkeypatch)
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    options = ["--input", tmp_path / "in.jsonl", "--temperature", 1, "--seed", 3, "-n", 2]
    return lambda *more: run("generate", *options, *more)


def answer(prompt):
    return cj.generate(tiny_params(), [prompt], tokenizer=letter_tokenizer(), max_new_tokens=6)[0].text


def test_a_prompt_gets_the_chat_template_unless_it_is_raw(run, monkeypatch):
    code, out, err = run("generate", "Hi")
    assert (code, out) == (0, answer([{"role": "user", "content": "Hi"}]) + "\n")
    assert "limit of 6 tokens" in err
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
    assert run("generate", "--raw", "-")[1] == answer("Hi") + "\n"


def test_a_run_cut_anywhere_goes_on_to_the_same_file(batch, tmp_path, monkeypatch):
    path, whole = tmp_path / "out.jsonl", batch()[1]
    lines = [json.loads(line) for line in whole.splitlines()]
    assert [(line["index"], line["input"]) for line in lines] == [(i // 2, RECORDS[i // 2]) for i in range(10)]
    assert [len(line["tokens"]) for line in lines[::2]] == [6, 20, 6, 0, 6]
    with monkeypatch.context() as patch:
        patch.setattr(answers.Answers, "sort", lambda _: None)
        batch("--output", path)
    unsorted = path.read_text()
    assert unsorted != whole
    end = unsorted.index("\n", 900)
    for cut in (0, 4, 50, end, end + 1, end + 2, len(unsorted) - 1, len(unsorted)):
        path.write_text(unsorted[:cut])
        steps = watch(monkeypatch, "decode")
        assert batch("--output", path)[0] == 0
        assert path.read_text() == whole
    assert steps == []
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_another_file_or_run_is_never_overwritten(batch, tmp_path):
    path = tmp_path / "out.jsonl"

    def assert_refused(message, *more):
        before = path.read_bytes()
        code, _, err = batch("--output", path, *more)
        assert (code, path.read_bytes()) == (1, before) and message in err

    batch("--output", path)
    assert_refused("other settings", "--top-k", 5)
    with pytest.raises(cj.CombsError, match="another input"), answers.open_answers(path, ["changed"], ""):
        pass
    path.write_text("")
    with answers.open_answers(path, [], ""):
        assert_refused("another run is writing")
    for text in ("my notes", '{"prompt": "x"}\n'):
        path.write_text(text)
        assert_refused("line 1 is not an answer")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "x"}', 'its keys are "question"'),
        ("3", "expected a string"),
        ('{"prompt": "x", "max_new_tokens": "5"}', "max_new_tokens must"),
        ('{"prompt": [500]}', "token id 500"),
    ],
)
def test_a_bad_line_is_named(batch, tmp_path, line, message):
    (tmp_path / "in.jsonl").write_text(f'"fine"\n\n{line}\n')
    code, out, err = batch()
    assert (code, out) == (1, "") and "line 3" in err and message in err


def test_chat_keeps_its_cache_between_turns(run, monkeypatch):
    first = [{"role": "user", "content": "Hi"}]
    second = [*first, {"role": "assistant", "content": answer(first)}, {"role": "user", "content": "More"}]
    expected = "".join(answer(messages) + "\n" for messages in (first, second, first))
    passes = watch(monkeypatch, "prefill")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n/reset\nHi\n/exit\nnever\n"))
    assert run("chat")[:2] == (0, expected)
    assert prefilled(passes) <= len(letter_tokenizer().chat(second)) - 4


def test_the_real_model_answers(smollm2, capsys, monkeypatch):
    assert main.main(["generate", smollm2, "What is the capital of France?"]) == 0
    assert capsys.readouterr().out == "The capital of France is Paris.\n"
