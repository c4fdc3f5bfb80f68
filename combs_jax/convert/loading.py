"""`load` and its siblings: from a source of any format to params, a spec or a tokenizer."""

import os
from pathlib import Path
from typing import Any, TypeAlias

from jax.typing import DTypeLike

from combs_jax.convert import hf
from combs_jax.convert.builder import plan
from combs_jax.convert.config import resolve_config
from combs_jax.convert.hf_tokenizer import read_tokenizer
from combs_jax.convert.placement import place
from combs_jax.convert.sources import open_folder, read_json
from combs_jax.params import ModelInfo, Params, weight_dtype
from combs_jax.spec import ArchSpec
from combs_jax.text import Tokenizer

Source: TypeAlias = str | os.PathLike[str]


def load(
    source: Source,
    *,
    dtype: DTypeLike | None = None,
    device: Any = None,
    revision: str | None = None,
    prefix: str | None = None,
    tie_embeddings: bool | None = None,
) -> Params:
    """The params of a hub id or a folder. `dtype=None` means bfloat16.

    `prefix` names the decoder within a larger checkpoint. `tie_embeddings` overrides the config's flag.
    """
    dtype = weight_dtype(dtype)
    return place(plan(hf.read_checkpoint(open_folder(source, revision)), prefix, tie_embeddings), dtype, device)


def describe(source: Source, revision: str | None = None) -> tuple[ArchSpec, ModelInfo]:
    """A source's spec and info, without reading its weights."""
    if (path := Path(source).expanduser()).is_file():
        return resolve_config(read_json(path))
    return hf.read_config(open_folder(source, revision))


def load_spec(source: Source, *, revision: str | None = None) -> ArchSpec:
    """The ArchSpec alone, without reading weights. `source` may also be a lone config file."""
    return describe(source, revision)[0]


def load_tokenizer(source: Source, *, revision: str | None = None) -> Tokenizer:
    """A checkpoint's tokenizer, with its chat template."""
    return read_tokenizer(open_folder(source, revision))
