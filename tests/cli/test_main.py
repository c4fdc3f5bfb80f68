import errno
import os
import subprocess
import sys
import time

import jax
import pytest

import combs_jax as cj
from combs_jax.cli import info
from combs_jax.cli.main import COMMANDS, main


def test_the_command_keeps_a_compile_cache(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    main(["info", str(tmp_path)])
    own = jax.config.jax_compilation_cache_dir
    assert settings.get("jax_compilation_cache_dir") == (None if own else str(tmp_path / "combs_jax"))


@pytest.mark.parametrize(("flag", "shown"), [("--help", list(COMMANDS)), ("--version", [cj.__version__])])
def test_help_and_version(flag, shown, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([flag])
    printed = capsys.readouterr().out
    assert all(word in printed for word in shown)


def test_an_error_is_one_line(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    for source, cause in ((tmp_path, "unknown architecture 'bert'"), (tmp_path / "absent", "does not exist")):
        assert main(["info", str(source)]) == 1
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        assert cause in err


@pytest.mark.parametrize(
    ("error", "code", "shown"),
    [(KeyboardInterrupt(), 130, "\n"), (OSError(errno.ENOSPC, "No space"), 1, "combs-jax: [Errno 28] No space\n")],
)
def test_an_interrupt_or_a_full_disk_ends_cleanly(error, code, shown, monkeypatch, capsys):
    def fail(args):
        raise error

    monkeypatch.setattr(info, "run", fail)
    assert main(["info", "model"]) == code
    assert capsys.readouterr().err == shown


def test_an_interrupt_within_a_finalizer_is_not_lost(monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def run(args):
        Interrupted()
        for _ in range(1000):
            time.sleep(0.01)

    monkeypatch.setattr(info, "run", run)
    assert main(["info", "model"]) == 130


def test_running_out_of_device_memory_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(info, "run", lambda args: jax.numpy.zeros((2**25, 2**25)).block_until_ready())
    assert main(["info", "model"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("combs-jax: out of memory")


def test_a_closed_pipe_ends_quietly(tmp_path, request):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1}')
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "combs_jax", "info", str(tmp_path)]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, cwd=request.config.rootpath)
    os.close(writer)
    assert done.returncode == 141
    assert "Error" not in done.stderr
