"""Which GGUF file a source names, and the parts of a split file."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from combs_jax.convert.sources import Folder, open_folder
from combs_jax.errors import CombsError

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)", re.IGNORECASE)
_TAGGED = re.compile(r"(.{2,}):([\w.-]+)")
_NOT_A_MODEL = re.compile(r"(^|/)\.|mmproj|(^|[/.])imatrix\w*\.gguf$", re.IGNORECASE)


class GgufSource(NamedTuple):
    """A GGUF file, or any part of a split one. Nothing is fetched until a part is asked for."""

    folder: Folder
    name: str

    def part(self, index: int = 0) -> Path:
        return self.folder.require(_part_name(self.name, index))


def _part_name(name: str, index: int) -> str:
    return PART.sub(rf"-{index + 1:05}-of-\2", name)


def local_file(source: str | os.PathLike[str]) -> Path | None:
    named = isinstance(source, str | os.PathLike) and os.path.expanduser(source)
    return Path(named) if named and os.path.isfile(named) else None


def is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return True
    try:
        with path.open("rb") as file:  # model servers keep GGUF files under their hashes
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise CombsError(f"cannot read {path}: {error.strerror}") from error


def _models(folder: Folder) -> list[str]:
    files = (name for name in folder.files() if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name))
    return sorted({_part_name(name, 0) for name in files})


def _choose(folder: Folder, matches: list[str], wanted: str) -> GgufSource:
    if len(matches) == 1:
        return GgufSource(folder, matches[0])
    choices = matches or _models(folder)
    advice = f". Name one, as in {folder.name}/{choices[0]}. The choices are {', '.join(choices)}" if choices else ""
    if matches:
        raise CombsError(f"{folder.name} has several GGUF files{wanted}{advice}")
    raise folder.lacks(f"GGUF file{wanted}", advice)


def open_source(source: str | os.PathLike[str], revision: str | None = None) -> GgufSource | Folder:
    """The GGUF file that `source` names, or else its folder."""
    if (path := local_file(source)) and is_gguf(path):
        return GgufSource(Folder(str(path.parent), path.parent), path.name)
    if isinstance(source, str) and not os.path.exists(os.path.expanduser(source)):
        if named := _HUB_FILE.fullmatch(source):
            if os.path.isdir(named[1]):
                raise CombsError(f"{source} does not exist")
            folder = open_folder(named[1], revision)
            return _choose(folder, [name for name in folder.files() if name == named[2]], f" named {named[2]}")
        if tagged := _TAGGED.fullmatch(source):
            folder = open_folder(tagged[1], revision)
            tag = re.compile(rf"(^|[-_./]){re.escape(tagged[2])}($|[-./])", re.IGNORECASE)
            return _choose(folder, list(filter(tag.search, _models(folder))), f" for {tagged[2]}")
        if source.lower().endswith(".gguf") and os.path.isdir(os.path.dirname(source)):
            raise CombsError(f"{source} does not exist")
    folder = open_folder(source, revision)
    if (models := _models(folder)) and not any(name.endswith(".safetensors") for name in folder.files()):
        return _choose(folder, models, "")
    return folder
