"""The text and JSON Lines files that users hand to the commands."""

import json
from pathlib import Path
from typing import Any

from combs_jax.errors import CombsError


def read_text(path: str) -> str:
    """A UTF-8 file's text, without a byte order mark and with its line ends as "\\n"."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CombsError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    except OSError as error:
        raise CombsError(f"cannot read {path}: {error.strerror}") from error


def read_json_lines(path: str) -> list[tuple[int, Any]]:
    """Each line's number and value. Blank lines are passed over."""
    records = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                records.append((number, json.loads(line)))
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                way_out = ", with no array around them" if line.strip() in ("[", "[{") else ""
                raise CombsError(
                    f"{path}, line {number}: not valid JSON ({reason}); put one value on each line{way_out}"
                ) from error
    return records
