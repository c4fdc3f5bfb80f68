"""A GGUF file's metadata and table of tensors. No count or length in it is trusted."""

import contextlib
import dataclasses
import math
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from combs_jax.convert.sources import refuse_lfs_pointer
from combs_jax.errors import CombsError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 * 2**20
MAX_ENTRIES = 2**16  # keys, and tensors
MAX_ITEMS = 2**22  # of one array

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by GGUFValueType
_REQUIRED: Any = object()


class Metadata(dict[str, Any]):
    """A file's keys. Arrays are lists."""

    def value(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """The value at `key`, refused unless it is of the type `kind`."""
        if key not in self:
            if default is _REQUIRED:
                raise CombsError(f"it lacks the key {key}")
            return default
        value = self[key]
        if type(value) in (kind, int if kind in (float, bool) else kind):
            return kind(value)
        raise CombsError(f"its key {key} must be of the type {kind.__name__}, not {type(value).__name__}")

    def array(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if (items := self.value(key, list, default)) and type(items[0]) is not kind:
            raise CombsError(f"its key {key} must list {kind.__name__} values, not {type(items[0]).__name__}")
        return items


class Entry(NamedTuple):
    """Where a tensor's bytes are."""

    path: Path
    offset: int
    shape: tuple[int, ...]  # rows first, as in NumPy
    type: GGMLQuantizationType

    @property
    def byte_shape(self) -> tuple[int, ...]:
        block, size = GGML_QUANT_SIZES[self.type]
        return (*self.shape[:-1], self.shape[-1] // block * size)

    def blocks(self) -> np.ndarray:
        """Maps just these bytes, until the array goes."""
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, self.byte_shape))


def shortest(number: float) -> float:
    """The shortest decimal with the same float32 value: 1e-05, where the file holds 9.99999974e-06."""
    return float(str(np.float32(number)))


@contextlib.contextmanager
def about(path: Path) -> Iterator[None]:
    """Names the file in errors about its content."""
    try:
        yield
    except (CombsError, OSError) as error:
        raise CombsError(f"cannot load {path}: {getattr(error, 'strerror', None) or error}") from error


@dataclasses.dataclass
class _Cursor:
    data: mmap.mmap
    at: int = 0

    def __post_init__(self) -> None:
        self.end = min(len(self.data), MAX_HEADER_BYTES)

    def check(self, count: int) -> None:
        if self.at + count > len(self.data):
            raise CombsError("it is cut short or damaged: its header runs past its end. Fetch it again")
        if self.at + count > self.end:
            raise CombsError(f"it is damaged, or its header is larger than the limit of {self.end >> 20} MiB")

    def take(self, count: int) -> bytes:
        self.check(count)
        self.at += count
        return self.data[self.at - count : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        if (count := self.number(code)) > limit:
            raise CombsError(f"it is damaged: its header claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """`string` many times over, inlined: a vocabulary and its merges are half a million strings."""
        data, at, end, length, found = self.data, self.at, self.end, struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            start = at + 8
            at = start + length(data, at)[0] if start <= end else start
            if at > end:
                self.check(at - self.at)
            found.append(data[start:at].decode("utf-8", "replace"))
        self.at = at
        return found

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind in _NUMBERS:
            number = self.number(_NUMBERS[kind])
            return shortest(number) if kind == GGUFValueType.FLOAT32 else number
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind == GGUFValueType.ARRAY:
            kind, count = self.number("I"), self.count("items in an array", MAX_ITEMS)
            if kind == GGUFValueType.STRING:
                return self.strings(count)
            if kind in _NUMBERS:
                code = f"<{_NUMBERS[kind]}"
                return np.frombuffer(self.take(count * struct.calcsize(code)), code).tolist()
        raise CombsError(f"it is damaged: its key {key[:80]!r} has the unknown value type {kind}")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[_Cursor]:
    refuse_lfs_pointer(path)
    with about(path), path.open("rb") as file:
        if file.read(4) != MAGIC:
            raise CombsError("it is not a GGUF file, which starts with the letters GGUF. Fetch it again")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield _Cursor(data, len(MAGIC))


def _metadata(cursor: _Cursor) -> tuple[Metadata, int]:
    """The keys, and the number of tensors."""
    if (version := cursor.number("I")) not in (2, 3):
        found = "big-endian" if version in (2 << 24, 3 << 24) else f"of GGUF version {version}"
        raise CombsError(f"it is {found}; little-endian files of versions 2 and 3 are implemented")
    tensors, metadata, items = cursor.count("tensors", MAX_ENTRIES), Metadata(), 0
    for _ in range(cursor.count("keys", MAX_ENTRIES)):
        if (key := cursor.string()) in metadata:
            raise CombsError(f"it is damaged: it holds the key {key[:80]!r} twice")
        metadata[key] = value = cursor.value(key)
        if (items := items + (len(value) if isinstance(value, list) else 0)) > 4 * MAX_ITEMS:
            raise CombsError(f"its arrays hold more items than the limit of {4 * MAX_ITEMS:,}")
    return metadata, tensors


def _entry(cursor: _Cursor, path: Path, name: str) -> Entry:
    shape = tuple(reversed([cursor.number("Q") for _ in range(cursor.count("dimensions", 4, "I"))]))
    number, offset = cursor.number("I"), cursor.number("Q")
    if number not in GGML_QUANT_SIZES:
        raise CombsError(f"its tensor {name} has the unknown type {number}; a newer gguf package may know it")
    kind = GGMLQuantizationType(number)
    if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
        raise CombsError(f"it is damaged: a {kind.name} tensor cannot have the shape {shape}, as {name} does")
    return Entry(path, offset, shape, kind)


def read_metadata(path: Path) -> Metadata:
    with _open(path) as cursor:
        return _metadata(cursor)[0]


def read_header(path: Path) -> tuple[Metadata, dict[str, Entry]]:
    """The keys and the tensors, each of which is known to have bytes of its own within the file."""
    with _open(path) as cursor:
        metadata, count = _metadata(cursor)
        entries: dict[str, Entry] = {}
        for _ in range(count):
            if (name := cursor.string()[:128]) in entries:
                raise CombsError(f"it holds the tensor {name} twice")
            entries[name] = _entry(cursor, path, name)
        alignment = metadata.value("general.alignment", int, GGUF_DEFAULT_ALIGNMENT)
        if alignment < 1 or alignment & (alignment - 1):
            raise CombsError(f"it is damaged: its alignment, {alignment}, is not a power of two")
        start, used = cursor.at + -cursor.at % alignment, 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1].offset):
            if entry.offset != used + -used % alignment:  # also shows a wrong type or shape in the one before
                raise CombsError(f"it is damaged: its tensor {name} does not start where the one before it ends")
            used = entry.offset + math.prod(entry.byte_shape)
            if start + used > len(cursor.data):
                raise CombsError(
                    f"it is cut short: it has {len(cursor.data):,} bytes, and its tensor {name} ends at "
                    f"{start + used:,}. Fetch it again"
                )
        return metadata, {name: entry._replace(offset=start + entry.offset) for name, entry in entries.items()}
