"""A GGUF file's tensors, as the builder takes them."""

import dataclasses
import functools
import re
from pathlib import Path

import gguf
import jax.numpy as jnp
import numpy as np

from combs_jax.convert import names
from combs_jax.convert.builder import Checkpoint, Plan, StoredTensor, plan
from combs_jax.convert.gguf.architectures import (
    ARCHITECTURES,
    DIVISORS,
    LONG,
    SHORT,
    Architecture,
    layout,
    reorder_rows,
)
from combs_jax.convert.gguf.files import PART, GgufSource
from combs_jax.convert.gguf.header import Entry, Metadata, about, read_header
from combs_jax.convert.gguf.keys import architecture_name, describe
from combs_jax.errors import CombsError
from combs_jax.params import weight_table
from combs_jax.quant import FORMATS
from combs_jax.spec import ArchSpec

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}


def _stored(name: str, entry: Entry) -> StoredTensor:
    def dense() -> np.ndarray:
        if entry.type.name in FLOATS:
            return entry.blocks().view(FLOATS[entry.type.name])
        try:
            return gguf.dequantize(entry.blocks(), entry.type)
        except NotImplementedError as error:
            raise CombsError(
                f"the tensor {name} in {entry.path} is {entry.type.name}, which the gguf package cannot dequantize"
            ) from error

    if (kind := entry.type.name.lower()) in FORMATS and len(entry.shape) == 2:
        return StoredTensor(entry.shape, entry.blocks, kind)
    return StoredTensor(entry.shape, dense)


def _read_parts(source: GgufSource) -> tuple[Path, Metadata, dict[str, Entry]]:
    metadata, entries = read_header(first := source.part())
    with about(first):
        count = metadata.value("split.count", int, 0) or 1  # a merged file says 0
        named = PART.search(source.name)
        if count > 1 and (not named or int(named[2]) != count or metadata.get("split.no", 0) != 0):
            raise CombsError(
                f"it is one of {count} parts, which must keep their own names, from NAME-00001-of-{count:05}.gguf on"
            )
        architecture_name(metadata)  # so that an unknown one costs no further download
    for index in range(1, count):
        keys, more = read_header(path := source.part(index))
        with about(path):
            wanted = {
                "split.no": index,
                "split.count": count,
                "split.tensors.count": metadata.get("split.tensors.count"),
            }
            if any(keys.get(key) != value for key, value in wanted.items()):
                raise CombsError(f"it is not part {index + 1} of the same split as {first.name}")
            if twice := more.keys() & entries.keys():
                raise CombsError(f"its tensor {min(twice)} is in an earlier part too")
        entries |= more
    return first, metadata, entries


def _restored(tensor: StoredTensor, path: str, spec: ArchSpec, architecture: Architecture) -> np.ndarray:
    values = reorder_rows(tensor.read(), path, spec, architecture, to_file=False)
    if spec.norm_offset and path.endswith("norm"):  # the file holds the whole gain
        return values.astype(np.float32) - spec.norm_offset
    return values


def read_plan(source: GgufSource, tie_embeddings: bool | None = None) -> Plan:
    """Reads the headers only."""
    first, metadata, entries = _read_parts(source)
    stored = {name: _stored(name, entry) for name, entry in entries.items()}
    with about(first):
        spec, info = describe(metadata, stored)
        architecture, table = ARCHITECTURES[metadata["general.architecture"]], weight_table(spec)
        tensors: dict[str, StoredTensor] = {}
        own_names: dict[str, str] = {}  # for the builder's messages
        for name, paths in layout(spec, architecture, stored).items():
            own_names |= {names.tensor_name(path, None): name for path in paths}
            if (whole := stored.pop(name, None)) is None:
                continue
            # Each weight gets its share of the rows, so a fused tensor of a wrong size fails as its last weight.
            start = 0
            for path in paths:
                rows = max(whole.shape[0] - start, 0) if path == paths[-1] else table[path].shape[0]
                part, start = whole.rows(start, rows), start + rows
                read = functools.partial(_restored, part, path, spec, architecture)
                tensors[names.tensor_name(path, None)] = part._replace(read=read)
        try:  # without a family, the builder expects Llama's names, with nothing fused
            checked = plan(Checkpoint(spec, dataclasses.replace(info, family=None), tensors), "model.", tie_embeddings)
        except CombsError as error:
            message = re.sub(r"\w[\w.]+", lambda word: own_names.get(word[0], word[0]), str(error))
            raise CombsError(message) from error
        if unused := sorted(stored.keys() - {DIVISORS, SHORT, LONG}):
            raise CombsError(f"it holds tensors that its keys do not account for, such as {', '.join(unused[:3])}")
    return checked._replace(info=info)
