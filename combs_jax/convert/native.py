"""Our own format: a manifest, beside Orbax checkpoints of arrays by name. docs/checkpoints.md defines it.

Every later release must read what this one writes. So nothing here follows the structure of the pytree, or the device
layout of packed weights, and a change that an older release would misread needs a new VERSION.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from combs_jax.convert import orbax_store, static
from combs_jax.convert.builder import Plan, StoredTensor
from combs_jax.convert.hf_tokenizer import write_tokenizer
from combs_jax.convert.sources import Folder, read_json, refuse_lfs_pointer, write_json
from combs_jax.errors import CombsError, whole_number
from combs_jax.params import ModelInfo, Params, weight_table
from combs_jax.progress import progress
from combs_jax.quant import FORMATS, Packed
from combs_jax.quant.blocks import BLOCKS, to_blocks
from combs_jax.sharding.weights import gathered, on_host
from combs_jax.spec import ArchSpec
from combs_jax.text import Tokenizer
from combs_jax.weights import LowRank, nbytes

MANIFEST = "combs_jax.json"
VERSION = 1
PART_BYTES = 500 * 10**6  # the host holds about three copies of the part that is being written
FLOATS = ("bfloat16", "float16", "float32")
FACTORS = (".lora_a", ".lora_b")  # after the path of an adapted weight


class Entry(NamedTuple):
    """One stored array."""

    part: str  # the Orbax checkpoint that holds it
    type: str  # one of FLOATS, or a key of quant.FORMATS
    shape: tuple[int, ...]  # in weights, also when packed


class Manifest(NamedTuple):
    spec: ArchSpec
    info: ModelInfo
    remat: bool
    arrays: dict[str, Entry]
    lora_scales: dict[str, float]
    files: list[str]  # of all the parts


def as_stored(weight: Any) -> np.ndarray:
    """A weight on the host: its values, or its GGUF blocks."""
    return on_host(to_blocks(gathered(weight)) if isinstance(weight, Packed) else weight)


def write(params: Params, folder: Path, tokenizer: Tokenizer | None) -> None:
    """Fills an empty folder, a part at a time, so that the host never holds the whole model."""
    arrays: dict[str, Any] = {}
    parts: dict[str, list[str]] = {}
    scales, entries, room = {}, {}, 0
    for path, weight in params.named().items():
        if isinstance(weight, LowRank):
            arrays |= {path: weight.base, path + FACTORS[0]: weight.a, path + FACTORS[1]: weight.b}
            scales[path] = float(weight.scale)
        else:
            arrays[path] = weight
    for name, array in arrays.items():
        kind = array.kind if isinstance(array, Packed) else array.dtype.name
        if kind not in (*FLOATS, *FORMATS):
            raise CombsError(f"{name} is {kind}, which cannot be saved; cast it to float32 or bfloat16")
        if nbytes(array) > room:
            parts[part := f"weights-{len(parts) + 1:05}"], room = [], PART_BYTES
        parts[part].append(name)
        room -= nbytes(array)
        entries[name] = Entry(part, kind, array.shape)._asdict()
    with progress("Saving", nbytes(arrays), "B") as bar:
        for part, names in parts.items():
            orbax_store.write(folder / part, {name: as_stored(arrays[name]) for name in names})
            bar.update(nbytes([arrays[name] for name in names]))
    manifest = {
        "version": VERSION,
        "model": static.to_plain(params.spec, params.info),
        "remat": params.remat,
        "arrays": entries,
        "lora_scales": scales,
        "files": sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()),
    }
    write_json(folder / MANIFEST, manifest)
    if tokenizer is not None:
        write_tokenizer(tokenizer, folder)


def _check(manifest: Manifest) -> None:
    """Raises ValueError or KeyError unless the arrays are just those that the spec and the adapters call for."""
    shapes = {path: leaf.shape for path, leaf in weight_table(manifest.spec).items()}
    packable = {path for path, shape in shapes.items() if len(shape) == 2}
    for path, scale in manifest.lora_scales.items():
        (out, width), rank = shapes[path], manifest.arrays[path + FACTORS[0]].shape[0]
        shapes |= {path + FACTORS[0]: (rank, width), path + FACTORS[1]: (out, rank)}
        if not math.isfinite(scale):
            raise ValueError(f"the LoRA scale of {path} is {scale}")
    for name in sorted({*shapes, *manifest.arrays}):
        part, kind, shape = manifest.arrays[name]
        if shape != shapes.get(name):
            raise ValueError(f"{name} has the shape {shape}, but the spec calls for {shapes.get(name)}")
        if kind not in FLOATS and (name not in packable or shape[1] % FORMATS[kind].block):
            raise ValueError(f"{name} cannot be {kind}")
        if f"{part}/{orbax_store.ROOT_FILE}" not in manifest.files:
            raise ValueError(f"the files of {part} are not listed")
    for file in manifest.files:
        if {"", ".."} & set(file.split("/")) or "\\" in file or ":" in file:
            raise ValueError(f"{file} is outside the folder")


def read_manifest(folder: Folder) -> Manifest:
    plain = read_json(path := folder.require(MANIFEST))
    if (version := whole_number(f"the version in {path}", plain.get("version"), 1)) > VERSION:
        raise CombsError(
            f"{folder.name} has format version {version}, and this release reads up to {VERSION}; upgrade combs-jax"
        )
    try:
        arrays = {name: Entry(one["part"], one["type"], tuple(one["shape"])) for name, one in plain["arrays"].items()}
        spec, info = static.from_plain(plain["model"])
        manifest = Manifest(spec, info, bool(plain["remat"]), arrays, plain["lora_scales"], plain["files"])
        _check(manifest)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CombsError(f"{path} is damaged ({error!r}); copy or save the checkpoint again") from error
    return manifest


def fetch(folder: Folder, manifest: Manifest) -> None:
    """Makes sure that every part is on this machine."""
    for file in manifest.files:
        refuse_lfs_pointer(folder.require(file))


def read_plan(folder: Folder, manifest: Manifest) -> Plan:
    """The weights and LoRA factors, to be read after `fetch`."""

    @functools.cache
    def reader(part: str) -> Callable[..., np.ndarray]:
        return orbax_store.open_reader(folder.require(f"{part}/{orbax_store.ROOT_FILE}").parent)

    def stored(name: str, part: str, kind: str, shape: tuple[int, ...]) -> StoredTensor:
        if kind in FLOATS:
            return StoredTensor(shape, lambda: reader(part)(name, shape, jnp.dtype(kind)))
        row_bytes = shape[1] // FORMATS[kind].block * BLOCKS[kind].size
        return StoredTensor(shape, lambda: reader(part)(name, (shape[0], row_bytes), np.dtype(np.uint8)), kind)

    return Plan(manifest.spec, manifest.info, {name: stored(name, *entry) for name, entry in manifest.arrays.items()})
