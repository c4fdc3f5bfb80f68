"""Where a checkpoint's files are: in a folder, or in a hub repository from which only the needed ones are fetched."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from combs_jax.errors import CombsError

MAX_JSON_BYTES = 256 * 2**20
HUB_TIMEOUT = 30  # seconds for a repository's list of files
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@contextlib.contextmanager
def hub_errors(repo: str, revision: str | None) -> Iterator[None]:
    """Turns the hub client's failures into errors that name the cause."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise CombsError(
            f"{repo} is gated: accept its terms on its page on the hub, then run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CombsError(f"{repo} has no revision {revision!r}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CombsError(
            f"{repo} is neither a local path nor a repository on the hub. "
            "Check its spelling; if it is private, run `hf auth login`"
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        hint = ". It is no local path either: is the name misspelt, or the model gated?" * (status < 500)
        raise CombsError(f"cannot fetch {repo}: the hub answered {status}{hint}") from error
    except CombsError:
        raise
    except Exception as error:  # a full disk, or the transport, which differs with each release of the client
        raise CombsError(f"cannot fetch {repo}: {' '.join(str(error).split())}") from error


@dataclasses.dataclass
class Folder:
    """A checkpoint's files by name."""

    name: str  # a path, or a hub id
    path: Path | None = None  # of a local folder
    listing: frozenset[str] = frozenset()  # of a hub repository
    revision: str | None = None

    def find(self, file: str) -> Path | None:
        """The file on this machine, fetched if need be, or None if the checkpoint has none."""
        if self.path is not None:
            return self.path / file if os.path.isfile(self.path / file) else None
        if file not in self.listing:
            return None
        from huggingface_hub import hf_hub_download

        with hub_errors(self.name, self.revision):
            path = Path(hf_hub_download(self.name, file, revision=self.revision))
        self.revision = path.parents[file.count("/")].name  # later files come from the same commit
        return path

    def require(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise self.lacks(file)
        return path

    def lacks(self, what: str, advice: str = "") -> CombsError:
        if self.path not in (None, Path(self.name)):
            advice = " in its cached copy, and the hub cannot be reached"
        return CombsError(f"{self.name} has no {what}{advice}")

    def json(self, file: str) -> dict[str, Any] | None:
        return None if (path := self.find(file)) is None else read_json(path)

    def files(self) -> list[str]:
        """The names of the files, down to one folder deep."""
        if self.path is None:
            return sorted(self.listing)
        found = [*self.path.glob("*"), *self.path.glob("*/*")]
        return sorted(path.relative_to(self.path).as_posix() for path in found if path.is_file())


def _cached_copy(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import constants, file_download

    root = Path(constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=repo, repo_type="model"))
    named = root / "refs" / (revision or "main")
    snapshot = root / "snapshots" / (named.read_text() if named.is_file() else revision or "main")
    return snapshot if snapshot.is_dir() else None


def _open_hub(repo: str, revision: str | None) -> Folder:
    from huggingface_hub import errors, model_info

    with hub_errors(repo, revision):
        try:
            files = model_info(repo, revision=revision, timeout=HUB_TIMEOUT).siblings or []
        except (errors.RevisionNotFoundError, errors.HFValidationError):
            raise
        except Exception as error:
            if cached := _cached_copy(repo, revision):
                return Folder(repo, cached)
            if isinstance(error, errors.HfHubHTTPError):
                raise
            raise ConnectionError(f"the hub cannot be reached ({error}), and there is no cached copy") from error
    return Folder(repo, listing=frozenset(file.rfilename for file in files), revision=revision)


def open_folder(source: str | os.PathLike[str], revision: str | None = None) -> Folder:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise CombsError(f"a source is a path or a hub id, not {source!r}")
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        return Folder(str(path), path)
    if os.path.exists(path):
        raise CombsError(f"{source} is a file; name the checkpoint's folder, or a .gguf file")
    if isinstance(source, str) and _HUB_ID.fullmatch(source):
        return _open_hub(source, revision)
    raise CombsError(f"{source} does not exist, and is not a hub id such as 'org/model'")


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise CombsError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")


def read_text(path: Path) -> str:
    try:
        refuse_lfs_pointer(path)
        if path.stat().st_size > MAX_JSON_BYTES:
            raise CombsError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CombsError(f"cannot read {path} as UTF-8 text: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CombsError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CombsError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")
