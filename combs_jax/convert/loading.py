"""`load` and its siblings: from a source of any format to params, a spec or a tokenizer."""

import contextlib
import dataclasses
import math
import os
from pathlib import Path
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from combs_jax.convert import atomic, fit, hf, native, placement
from combs_jax.convert.builder import Plan, StoredTensor, plan
from combs_jax.convert.config import resolve_config
from combs_jax.convert.gguf.files import GgufSource, is_gguf, local_file, open_source
from combs_jax.convert.hf_tokenizer import read_tokenizer
from combs_jax.convert.placement import Destination, Form
from combs_jax.convert.sources import Folder, read_json
from combs_jax.errors import CombsError
from combs_jax.memory import most_bytes
from combs_jax.params import ModelInfo, Params, weight_dtype
from combs_jax.spec import ArchSpec
from combs_jax.text import Tokenizer
from combs_jax.weights import LowRank, nbytes

ATTEMPTS = 3  # at a checkpoint that is being replaced

Source: TypeAlias = str | os.PathLike[str]


def _open(source: Source, revision: str | None) -> tuple[GgufSource | Folder, native.Manifest | None]:
    """The source's files, and their manifest if they are in our own format."""
    found = open_source(source := atomic.current(source), revision)
    folder = found.folder if isinstance(found, GgufSource) else found
    if folder is not found and Path(folder.name) != Path(source).expanduser():  # one file was asked for
        return found, None
    return (folder, native.read_manifest(folder)) if folder.find(native.MANIFEST) else (found, None)


def _gguf_plan(source: GgufSource, tie_embeddings: bool | None = None) -> Plan:
    from combs_jax.convert.gguf.reader import read_plan

    return read_plan(source, tie_embeddings)


def _check_room(spec: ArchSpec, forms: dict[str, Form], to: Destination, **details: Any) -> None:
    fit.check_room(spec, nbytes(forms), min(to.devices, key=most_bytes), share=to.share(spec, forms), **details)


def _hf_plan(folder: Folder, dtype: np.dtype, to: Destination, prefix: str | None, tie_embeddings: bool | None) -> Plan:
    """Refuses before the download what the config alone shows to be too large. The head may turn out to be absent."""
    spec = hf.read_config(folder)[0]
    least = fit.model_bytes(dataclasses.replace(spec, head="tied"), dtype)
    _check_room(spec, fit.abstract_weights(spec, dtype), to, least=least)
    return plan(hf.read_checkpoint(folder), prefix, tie_embeddings)


def _load_saved(
    folder: Folder, manifest: native.Manifest, dtype: np.dtype | None, packed: bool, to: Destination
) -> Params:
    checked = native.read_plan(folder, manifest)
    saved = {name: jnp.dtype(entry.type) for name, entry in manifest.arrays.items() if entry.type in native.FLOATS}
    kept = {name: own for name, own in saved.items() if dtype is None or name.endswith(native.FACTORS)}
    forms = placement.choose_forms(checked, saved["final_norm"] if dtype is None else dtype, packed, kept)
    _check_room(checked.spec, forms, to, kinds=checked.kinds)
    native.fetch(folder, manifest)
    weights = placement.place_tensors(checked, forms, to)
    for path, scale in manifest.lora_scales.items():
        a, b = (weights.pop(path + suffix) for suffix in native.FACTORS)
        weights[path] = LowRank(weights[path], a, b, scale)
    return dataclasses.replace(Params.from_named(checked.spec, checked.info, weights), remat=manifest.remat)


def _identity(source: Source) -> list[tuple[int, int]]:
    """What changes when a save replaces a local checkpoint."""
    marks = []
    for name in ("", native.MANIFEST, "config.json"):
        with contextlib.suppress(OSError, TypeError, ValueError):
            if (path := Path(os.path.expanduser(atomic.current(source)), name)).is_file():
                marks.append((path.stat().st_ino, path.stat().st_mtime_ns))
    return marks


def load(
    source: Source,
    *,
    dtype: DTypeLike | None = None,
    packed: bool | None = None,
    device: Any = None,
    mesh: Mesh | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    tie_embeddings: bool | None = None,
) -> Params:
    """The params of a hub id, a folder, a .gguf file, "org/repo:Q4_K_M" or "org/repo/file.gguf".

    `dtype=None` means bfloat16. `packed` says whether quantized weights stay so; by default they do, except on a CPU
    with room for them dense. For a folder saved with Orbax, both default to exactly what was saved. `prefix` names the
    decoder within a larger checkpoint. `tie_embeddings` overrides the config's flag. `mesh`, with the axes "data" and
    "model", splits the weights among its devices.
    """
    dense, to = weight_dtype(dtype), Destination.of(device, mesh)
    if packed not in (None, True, False):
        raise CombsError(f"packed must be True, False or None, not {packed!r}; quantize(params, kind) packs a model")

    def read() -> Params:
        found, manifest = _open(source, revision)
        if manifest and isinstance(found, Folder):
            if prefix is not None or tie_embeddings is not None:
                raise CombsError(f"{source} holds one finished model, so prefix= and tie_embeddings= do not apply")
            return _load_saved(found, manifest, None if dtype is None else dense, packed in (None, True), to)
        if isinstance(found, Folder):
            checked = _hf_plan(found, dense, to, prefix, tie_embeddings)
        elif prefix is not None:
            raise CombsError("a GGUF file holds one decoder, so prefix= does not apply")
        else:
            checked = _gguf_plan(found, tie_embeddings)
        stays = placement.stays_packed(checked, dense, to) if packed is None else packed
        _check_room(checked.spec, forms := placement.choose_forms(checked, dense, stays), to, kinds=checked.kinds)
        return Params.from_named(checked.spec, checked.info, placement.place_tensors(checked, forms, to))

    for _ in range(ATTEMPTS):  # tensors are opened by name, so a save in between would mix two models
        before = _identity(source)
        try:
            params = read()
        except (CombsError, OSError, ValueError):
            if _identity(source) == before:
                raise
        else:
            if _identity(source) == before:
                return params
            del params
    raise CombsError(f"{source} was replaced {ATTEMPTS} times while it was being read; try again when saving has ended")


def _is_bfloat16(tensor: StoredTensor) -> bool:
    """GGUF widens every vector to float32, so a vector is judged by its values."""
    values = tensor.read()
    return values.dtype == jnp.bfloat16 or (values.ndim == 1 and np.array_equal(values.astype(jnp.bfloat16), values))


def exact_dtype(source: Source, revision: str | None, packed: bool) -> str | None:
    """The `dtype` with which `load` rounds nothing, given whether quantized weights stay `packed`."""
    found, manifest = _open(source, revision)
    if isinstance(found, GgufSource):
        checked = _gguf_plan(found)
    elif manifest:
        checked = native.read_plan(found, manifest)
    else:
        checked = _hf_plan(found, weight_dtype(None), Destination(None, None), None, None)
    tensors = sorted(checked.weights.values(), key=lambda tensor: math.prod(tensor.shape))
    if not packed and any(tensor.kind for tensor in tensors):
        return "float32"
    return None if manifest or all(tensor.kind or _is_bfloat16(tensor) for tensor in tensors) else "float32"


def describe(source: Source, revision: str | None = None) -> tuple[ArchSpec, ModelInfo]:
    """A source's spec and info, without reading its weights."""
    if (path := local_file(source)) and not is_gguf(path):
        return describe(path.parent) if path.name == native.MANIFEST else resolve_config(read_json(path))
    found, manifest = _open(source, revision)
    if manifest:
        return manifest.spec, manifest.info
    return _gguf_plan(found)[:2] if isinstance(found, GgufSource) else hf.read_config(found)


def load_spec(source: Source, *, revision: str | None = None) -> ArchSpec:
    """The ArchSpec alone, without reading weights. `source` may also be a lone config file."""
    return describe(source, revision)[0]


def _tokenizer(source: Source, revision: str | None, required: bool) -> Any:
    found, _ = _open(source, revision)
    if not isinstance(found, GgufSource):
        present = required or any(name.startswith("tokenizer") for name in found.files())
        return read_tokenizer(found) if present else None
    from combs_jax.convert.gguf import header, vocabulary

    metadata = header.read_metadata(path := found.part())
    with header.about(path):
        return vocabulary.read_tokenizer(metadata) if required or vocabulary.TOKENS in metadata else None


def find_tokenizer(source: Source, revision: str | None = None) -> Tokenizer | None:
    """`load_tokenizer`, or None if the source has none."""
    return _tokenizer(source, revision, required=False)


def load_tokenizer(source: Source, *, revision: str | None = None) -> Tokenizer:
    """A checkpoint's tokenizer, with its chat template."""
    return _tokenizer(source, revision, required=True)
