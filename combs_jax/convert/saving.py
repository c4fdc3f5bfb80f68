"""`save`: a checkpoint appears whole or not at all, in any of the table's formats."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from combs_jax.errors import CombsError
from combs_jax.params import Params, check_fits
from combs_jax.text import Tokenizer


class Writer(NamedTuple):
    write: Callable[[Params, Path, Tokenizer | None], None]  # makes a file or a folder at a path that is free
    marker: str | None = None  # of a format that is a folder: a file by which such a folder is known


def _write_gguf(params: Params, path: Path, tokenizer: Tokenizer | None) -> None:
    from combs_jax.convert.gguf.writer import write

    write(params, path, tokenizer)


WRITERS = {"gguf": Writer(_write_gguf)}


def check_destination(path: str | os.PathLike[str], format: str, overwrite: bool) -> Path:
    """The absolute path, if a checkpoint may be written there."""
    target = Path(os.path.abspath(Path(path).expanduser()))
    if target.suffix.lower() == ".gguf" and format != "gguf":
        raise CombsError(f"{path} is named like a GGUF file, but the format is {format!r}; pass format='gguf'")
    if format not in WRITERS:
        raise CombsError(f"unknown format {format!r}; the choices are {', '.join(WRITERS)}")
    if not os.path.lexists(target):
        return target
    marker = WRITERS[format].marker
    if not (target.is_dir() if marker else target.is_file()):
        shape = "folder" if marker else "file"
        raise CombsError(f"the {format} format is a {shape}, and {path} exists but is not one; choose another path")
    if marker and not any(target.iterdir()):
        return target
    if marker and not any((target / writer.marker).exists() for writer in WRITERS.values() if writer.marker):
        raise CombsError(f"{path} holds files that are not a checkpoint, so it is never replaced; choose another path")
    if not overwrite:
        raise CombsError(f"{path} exists already; to replace it, pass overwrite=True (--overwrite to the command)")
    return target


def _flush(written: Path) -> None:
    """Puts the bytes on the disk before the name points to them. Some file systems report a full disk only now."""
    for path in (written, *written.rglob("*")):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _move(written: Path, target: Path) -> None:
    if not target.is_dir():
        os.replace(written, target)
        return
    # No rename replaces a folder. The old one waits beside it, where a kill between the two renames leaves it whole.
    old = written.parent.with_suffix(".old")
    try:
        target.rename(old)
        written.rename(target)
    except BaseException:
        if not os.path.lexists(target):
            old.rename(target)
        raise
    old.rename(written)  # to go with the scratch folder


def save(
    params: Params,
    path: str | os.PathLike[str],
    *,
    format: str = "orbax",
    tokenizer: Tokenizer | None = None,
    overwrite: bool = False,
) -> None:
    """Writes `params` as they are, with their spec and info, and `tokenizer` if one is given.

    The checkpoint is written beside `path` and then renamed, so a failure or a kill leaves what was there.
    """
    if not isinstance(params, Params):
        raise CombsError(f"save takes the params first and then the path, not a {type(params).__name__}")
    if not isinstance(tokenizer, Tokenizer | None):
        raise CombsError(f"tokenizer must come from load_tokenizer; this is a {type(tokenizer).__name__}")
    check_fits(params, params.spec)
    try:
        target = check_destination(path, format, overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(".partial", f".{target.name[:64]}.", target.parent))
        try:
            WRITERS[format].write(params, written := scratch / target.name, tokenizer)
            _flush(written)
            _move(written, check_destination(path, format, overwrite))  # again: writing can take minutes
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        reason = "the disk is full; free some space, or choose another" if full else error.strerror or error
        raise CombsError(f"cannot write {path}: {reason}") from error
