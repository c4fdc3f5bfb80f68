import errno
import os

import pytest

import combs_jax as cj
from combs_jax.convert import saving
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


def test_a_folder_is_replaced_only_if_it_is_a_checkpoint(params, tmp_path, monkeypatch):
    def write(params, path, tokenizer):
        path.mkdir()
        (path / "marker").write_text("new")

    monkeypatch.setitem(saving.WRITERS, "folder", saving.Writer(write, "marker"))
    (path := tmp_path / "model").mkdir()
    cj.save(params, path, format="folder")  # it is empty
    (path / "marker").write_text("old")
    with pytest.raises(cj.CombsError, match="exists already"):
        cj.save(params, path, format="folder")
    cj.save(params, path, format="folder", overwrite=True)
    assert (path / "marker").read_text() == "new" and list(tmp_path.iterdir()) == [path]
    with pytest.raises(cj.CombsError, match="never replaced"):
        cj.save(params, tmp_path, format="folder", overwrite=True)


def test_mistaken_arguments_are_named(params, tmp_path):
    for arguments, options, message in [
        ((params, tmp_path / "a.gguf"), {}, "pass format='gguf'"),
        ((params, tmp_path / "a"), {"format": "pickle"}, "unknown format"),
        ((params, tmp_path), {"format": "gguf", "overwrite": True}, "is a file"),
        ((tmp_path / "a.gguf", params), {"format": "gguf"}, "params first"),
        ((params, tmp_path / "a.gguf"), {"format": "gguf", "tokenizer": "org/model"}, "load_tokenizer"),
    ]:
        with pytest.raises(cj.CombsError, match=message):
            cj.save(*arguments, **options)
    assert not list(tmp_path.iterdir())
