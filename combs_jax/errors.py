"""The one error about a user's input."""

import operator
from typing import Any


class CombsError(Exception):
    """Something is wrong with an input. The message names the thing and the way out."""


def whole_number(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    """`value` as an int, refused unless it is a whole number from `least` to `most`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= operator.index(value) <= most:
        raise CombsError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}")
    return operator.index(value)
