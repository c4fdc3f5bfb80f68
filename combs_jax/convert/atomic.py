"""Replacing a file or a folder so that, at every instant, a reader finds the old one or the new one whole."""

import contextlib
import ctypes
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from combs_jax.errors import CombsError

_AT_FDCWD, _SWAP = -100, 2  # Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP have one value


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two names in one step, where the system and the file system can."""
    if sys.platform == "win32":
        return False
    library, first, second = ctypes.CDLL(None), os.fsencode(a), os.fsencode(b)
    if hasattr(library, "renameat2"):
        return library.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _SWAP) == 0
    return hasattr(library, "renamex_np") and library.renamex_np(first, second, _SWAP) == 0


def _aside(target: Path) -> Path:
    return target.parent / f".{target.name}.previous"


def current(source: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """What to read for `source`: itself, or the folder that an unfinished replacement has moved aside."""
    if not isinstance(source, str | os.PathLike):
        return source
    target = Path(os.path.realpath(os.path.expanduser(source)))
    return _aside(target) if not os.path.exists(target) and os.path.isdir(_aside(target)) else source


def destination(path: str | os.PathLike[str]) -> Path:
    """The absolute path to write. A link to a folder is followed, and a folder that was moved aside comes back."""
    if not isinstance(path, str | os.PathLike) or path == "" or "://" in str(path):
        raise CombsError(f"the destination must be a path on this machine, not {path!r}")
    target = Path(path).expanduser()
    target = target.absolute() if os.path.isfile(target) else Path(os.path.realpath(target))
    if (held := current(target)) != target:
        os.rename(held, target)
    return target


def _flush(written: Path) -> None:
    """Puts the bytes on the disk before the name points to them. Some file systems report a full disk only now."""
    for path in (written, *written.rglob("*")):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _move(written: Path, target: Path) -> None:
    """An old folder ends up in the scratch folder."""
    if os.path.isdir(old := _aside(target)):  # from a kill just after the second rename below
        old.rename(written.with_name("stale"))
    if target.exists():
        shutil.copymode(target, written)  # what was private stays so
    if not target.is_dir():
        os.replace(written, target)
    elif not _exchange(written, target):  # as on NFS: between two renames, `current` finds the old folder
        try:
            target.rename(old)
            written.rename(target)
        finally:
            if old.exists():
                old.rename(written if target.exists() else target)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], check: Callable[[Path], None]) -> Iterator[Path]:
    """Yields a free path. The file or folder that the caller makes there then takes the place of `path`.

    `check(target)` raises if what is at `path` must stay. It runs before the writing, and again after it.
    """
    try:
        check(target := destination(path))
        if target.is_dir() and (os.path.ismount(target) or target.samefile(".")):
            raise CombsError(f"{path} is the working folder or a mount point; name a new folder inside it")
        target.parent.mkdir(parents=True, exist_ok=True)
        # The scratch names avoid the target's, in which a writer's library may read a meaning.
        with tempfile.TemporaryDirectory(".partial", ".combs_jax.", target.parent, True) as scratch:
            yield (written := Path(scratch, "new"))
            _flush(written)
            check(target)
            _move(written, target)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "; the disk is full: free some space, or choose another" * full
        raise CombsError(f"cannot write {path}: {error.strerror or error}{advice}") from error
