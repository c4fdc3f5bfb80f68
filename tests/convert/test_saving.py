import errno
import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import combs_jax as cj
from combs_jax.convert import placement
from tests.convert.gguf.support import assert_same_weights, tiny_tokenizer
from tests.support import tiny_params


@pytest.fixture
def params():
    return tiny_params((None,))


def test_a_file_is_replaced_only_on_request(params, tmp_path):
    cj.save(params, path := tmp_path / "new" / "model.gguf", format="gguf")
    before, other = path.read_bytes(), tiny_params((None,), seed=1)
    with pytest.raises(cj.CombsError, match="overwrite=True"):
        cj.save(other, path, format="gguf")
    assert path.read_bytes() == before
    cj.save(other, path, format="gguf", overwrite=True)
    assert path.read_bytes() != before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [(OSError(errno.ENOSPC, ""), cj.CombsError, "disk is full"), (KeyboardInterrupt(), KeyboardInterrupt, None)],
)
def test_a_failure_leaves_the_old_file(failure, raised, message, params, tmp_path, monkeypatch):
    (path := tmp_path / "model.gguf").write_text("old")

    def fail(descriptor):
        assert path.read_text() == "old"  # what a kill at this moment would leave
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised, match=message):
        cj.save(params, path, format="gguf", overwrite=True)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("format", ["orbax", "hf"])
def test_a_folder_is_replaced_only_if_it_is_all_checkpoint(format, params, tmp_path):
    (path := tmp_path / "model").mkdir(0o700)
    cj.save(params, path, format=format, tokenizer=tiny_tokenizer())  # it is empty
    with pytest.raises(cj.CombsError, match="exists already"):
        cj.save(params, path, format=format)
    for mine in (path / "notes.txt", path / "weights-00001" / "notes.txt"):
        mine.parent.mkdir(exist_ok=True)
        mine.write_text("mine")
        with pytest.raises(cj.CombsError, match=r"notes\.txt.*never replaced"):
            cj.save(params, path, format=format, overwrite=True)
        mine.unlink()
    (link := tmp_path / "latest").symlink_to(path)
    cj.save(other := tiny_params((None,), seed=1), link, overwrite=True)
    assert_same_weights(cj.load(path), other)
    assert sorted(tmp_path.iterdir()) == [link, path] and link.is_symlink() and path.stat().st_mode & 0o777 == 0o700

    (application := tmp_path / "application").mkdir()
    (application / "config.json").write_text("{}")
    with pytest.raises(cj.CombsError, match="not a checkpoint"):
        cj.save(params, application, format=format, overwrite=True)


@pytest.mark.parametrize("format", ["orbax", "hf", "gguf"])
def test_params_outlive_the_source_that_they_are_saved_over(format, params, tmp_path):
    cj.save(params, path := tmp_path / "model", format=format)
    loaded = cj.load(path, dtype="float32")
    cj.save(loaded, path, format=format, overwrite=True)
    assert_same_weights(cj.load(path, dtype="float32"), params)
    cj.save(tiny_params((None,), seed=1), path, format=format, overwrite=True)
    assert_same_weights(loaded, params)


@pytest.mark.parametrize("format", ["orbax", "hf", "gguf"])
def test_a_save_during_a_load_does_not_mix_two_models(format, params, tmp_path, monkeypatch):
    cj.save(params, path := tmp_path / "model", format=format)
    place, calls, new = placement._place, itertools.count(), tiny_params((None,), seed=1)

    def interrupted(*arguments):
        if next(calls) == 3:
            cj.save(new, path, format=format, overwrite=True)
        return place(*arguments)

    monkeypatch.setattr(placement, "READERS", 1)
    monkeypatch.setattr(placement, "_place", interrupted)
    assert_same_weights(cj.load(path, dtype="float32"), new)


# Replaces a copy of the old folder, in a child that is killed before its first step on the disk, then its second, ...
KILLS = """
import itertools, os, shutil, signal, sys
from combs_jax.convert import atomic

os.chdir(sys.argv[1])
for swaps in (True, False):
    for step in itertools.count():
        shutil.copytree("old", target := f"run-{swaps}-{step:03}/model")
        if not os.fork():
            steps = itertools.count()
            watched = ("os.rename", "os.chmod", "os.remove", "ctypes.dlopen", "shutil.copytree")
            sys.addaudithook(lambda event, _: event in watched and next(steps) == step and os.kill(os.getpid(), 9))
            if not swaps:
                atomic._exchange = lambda a, b: False
            with atomic.replacing(target, lambda target: None) as written:
                shutil.copytree("new", written, copy_function=os.link)
            os._exit(0)
        if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
            break
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and renameat2")
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(params, tmp_path):
    models = {"old": params, "new": tiny_params((None,), seed=1)}
    for name, model in models.items():
        cj.save(model, tmp_path / name)
    subprocess.run([sys.executable, "-c", KILLS, tmp_path], check=True, cwd=Path(cj.__file__).parents[1])
    for swaps in (True, False):
        paths, seen = [run / "model" for run in sorted(tmp_path.glob(f"run-{swaps}-*"))], []
        for path in paths:
            loaded = cj.load(path)
            seen.append("old" if np.array_equal(loaded.embed, params.embed) else "new")
            assert_same_weights(loaded, models[seen[-1]])
        assert seen == sorted(seen, reverse=True) and seen.count("old") > 2 and seen.count("new") > 2
    (between,) = [path for path in paths if not path.exists()]  # killed between the two renames
    with pytest.raises(cj.CombsError, match="exists already"):
        cj.save(params, between)
    for path in (between, paths[seen.index("new")]):
        cj.save(params, path, overwrite=True)
        assert path.is_dir() and not list(path.parent.glob("*.previous"))


def test_mistaken_arguments_are_named(params, tmp_path):
    for arguments, options, message in [
        ((params, tmp_path / "a.gguf"), {}, "pass format='gguf'"),
        ((params, tmp_path / "a"), {"format": "pickle"}, "unknown format"),
        ((params, tmp_path), {"format": "gguf", "overwrite": True}, "is a file"),
        ((tmp_path / "a.gguf", params), {"format": "gguf"}, "params first"),
        ((params, "gs://bucket/model"), {}, "on this machine"),
        ((jax.eval_shape(lambda: params), tmp_path / "a"), {}, "without values"),
        ((cj.patch(params, {"layers.0.mlp_out": lambda x, position: x}), tmp_path / "a"), {}, "unpatch"),
        ((params, tmp_path / "a.gguf"), {"format": "gguf", "tokenizer": "org/model"}, "load_tokenizer"),
    ]:
        with pytest.raises(cj.CombsError, match=message):
            cj.save(*arguments, **options)
    assert not list(tmp_path.iterdir())
