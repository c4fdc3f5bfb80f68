"""`load` and its siblings: from a source of any format to params, a spec or a tokenizer."""

import os
from typing import Any, TypeAlias

from jax.typing import DTypeLike

from combs_jax.convert import hf
from combs_jax.convert.builder import Plan, plan
from combs_jax.convert.config import resolve_config
from combs_jax.convert.gguf.files import GgufSource, is_gguf, local_file, open_source
from combs_jax.convert.hf_tokenizer import read_tokenizer
from combs_jax.convert.placement import place
from combs_jax.convert.sources import read_json
from combs_jax.errors import CombsError
from combs_jax.params import ModelInfo, Params, weight_dtype
from combs_jax.spec import ArchSpec
from combs_jax.text import Tokenizer

Source: TypeAlias = str | os.PathLike[str]


def _gguf_plan(source: GgufSource, tie_embeddings: bool | None = None) -> Plan:
    from combs_jax.convert.gguf.reader import read_plan

    return read_plan(source, tie_embeddings)


def load(
    source: Source,
    *,
    dtype: DTypeLike | None = None,
    packed: bool | None = None,
    device: Any = None,
    revision: str | None = None,
    prefix: str | None = None,
    tie_embeddings: bool | None = None,
) -> Params:
    """The params of a hub id, a folder, a .gguf file, "org/repo:Q4_K_M" or "org/repo/file.gguf".

    `dtype=None` means bfloat16. `packed` says whether quantized weights stay so; by default they do, except on a CPU
    with room for them dense. `prefix` names the decoder within a larger checkpoint. `tie_embeddings` overrides the
    config's flag.
    """
    dtype = weight_dtype(dtype)
    if packed not in (None, True, False):
        raise CombsError(f"packed must be True, False or None, not {packed!r}; quantize(params, kind) packs a model")
    found = open_source(source, revision)
    if not isinstance(found, GgufSource):
        return place(plan(hf.read_checkpoint(found), prefix, tie_embeddings), dtype, device)
    if prefix is not None:
        raise CombsError("a GGUF file holds one decoder, so prefix= does not apply")
    return place(_gguf_plan(found, tie_embeddings), dtype, device, packed)


def describe(source: Source, revision: str | None = None) -> tuple[ArchSpec, ModelInfo]:
    """A source's spec and info, without reading its weights."""
    if (path := local_file(source)) and not is_gguf(path):
        return resolve_config(read_json(path))
    found = open_source(source, revision)
    return _gguf_plan(found)[:2] if isinstance(found, GgufSource) else hf.read_config(found)


def load_spec(source: Source, *, revision: str | None = None) -> ArchSpec:
    """The ArchSpec alone, without reading weights. `source` may also be a lone config file."""
    return describe(source, revision)[0]


def _tokenizer(source: Source, revision: str | None, required: bool) -> Any:
    found = open_source(source, revision)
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
