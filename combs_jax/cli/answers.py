"""The output file of `generate --input`: a line for each answer, from which a killed run goes on."""

import contextlib
import functools
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from combs_jax.errors import CombsError

_OPENING = b'{"index": '  # of every line
_spelled = functools.partial(json.dumps, sort_keys=True)  # compares NaN as equal to itself


class Answers:
    """Lines are added as answers finish, and put in the input's order at the end."""

    def __init__(self, path: Path, file: IO[bytes], inputs: list[Any], settings: str) -> None:
        self.path, self._file = path, file
        self.places: dict[tuple[int, int], int] = {}  # of each `(index, sample)` in the file
        file.seek(0)
        end = 0
        for number, line in enumerate(file, 1):
            try:
                answer = json.loads(line) if line.strip() else None
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]):
                    file.truncate(end)  # a kill cut this line short
                    break
                answer = line
            if line.strip():
                self.places[self._identify(answer, number, inputs, settings)] = end
            end += len(line)
            if not line.endswith(b"\n"):
                file.write(b"\n")

    def _identify(self, answer: Any, number: int, inputs: list[Any], settings: str) -> tuple[int, int]:
        fields = answer if isinstance(answer, dict) else {}
        index, sample = fields.get("index"), fields.get("sample")
        if not isinstance(index, int) or not isinstance(sample, int):
            fault = "is not an answer of this command"
        elif not 0 <= index < len(inputs) or _spelled(fields.get("input")) != _spelled(inputs[index]):
            fault = "answers another input"
        elif fields.get("settings") != settings:
            fault = "was made with another model or other settings"
        else:
            return index, sample
        raise CombsError(f"{self.path}, line {number} {fault}, so the run cannot go on from it. Name another --output")

    def add(self, answer: dict[str, Any]) -> None:
        self.places[answer["index"], answer["sample"]] = self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(answer).encode() + b"\n")
        self._file.flush()

    def sort(self) -> None:
        if list(self.places) == sorted(self.places):
            return
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.sorting")
        try:
            with draft.open("wb") as out:
                shutil.copymode(target, draft)
                for key in sorted(self.places):
                    self._file.seek(self.places[key])
                    out.write(self._file.readline())
                out.flush()
                os.fsync(out.fileno())
            if sys.platform == "win32":  # which cannot replace an open file
                self._file.close()
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def open_answers(name: str, inputs: list[Any], settings: str) -> Iterator[Answers]:
    path = Path(name)
    if path.exists() and not path.is_file():
        raise CombsError(f"--output {name} is not a regular file; without --output, answers go to standard output")
    with path.open("a+b") as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CombsError(f"another run is writing {name}; wait for it, or name another --output") from None
            except OSError:
                pass  # some network file systems have no locks
        answers = Answers(path, file, inputs, settings)
        yield answers
        answers.sort()
