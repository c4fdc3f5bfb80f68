"""`save`: a checkpoint appears whole or not at all, in any of the table's formats."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from combs_jax.convert import atomic, hf, native
from combs_jax.convert.hf_export import write_hf
from combs_jax.convert.sources import Folder
from combs_jax.errors import CombsError
from combs_jax.params import Params, check_fits
from combs_jax.text import Tokenizer
from combs_jax.text.tokenizer import check_tokenizer

# What may go when a checkpoint is replaced, beside its config and weights: its tokenizer, and file managers' litter.
_COMPANIONS = re.compile(
    r"tokenizer(_config)?\.json|special_tokens_map\.json|chat_template\.jinja|(.*/)?(\.DS_Store|Thumbs\.db)"
)


class Writer(NamedTuple):
    write: Callable[[Params, Path, Tokenizer | None], None]  # makes a file at a free path, or fills an empty folder
    folder: bool


def _write_gguf(params: Params, path: Path, tokenizer: Tokenizer | None) -> None:
    from combs_jax.convert.gguf.writer import write

    write(params, path, tokenizer)


WRITERS = {"orbax": Writer(native.write, True), "hf": Writer(write_hf, True), "gguf": Writer(_write_gguf, False)}


def _own_files(path: Path) -> set[str]:
    """The config and weights of the checkpoint in a folder; nothing if the folder is not one."""
    folder, configs = Folder(str(path), path), {"config.json", "generation_config.json"}
    if folder.find(native.MANIFEST):
        return {native.MANIFEST, *native.read_manifest(folder).files}
    if folder.find("config.json") and folder.find(hf.WEIGHTS):
        return {*configs, hf.WEIGHTS}
    if folder.find("config.json") and (index := folder.json(hf.INDEX)):
        with contextlib.suppress(KeyError, AttributeError, TypeError):
            return {*configs, hf.INDEX, *index["weight_map"].values()}
    return set()


def check_destination(target: Path, format: str, overwrite: bool) -> None:
    """Refuses a path at which a checkpoint may not be written."""
    if not isinstance(format, str) or format not in WRITERS:
        raise CombsError(f"unknown format {format!r}; the choices are {', '.join(WRITERS)}")
    if target.suffix.lower() == ".gguf" and format != "gguf":
        raise CombsError(f"{target} is named like a GGUF file, but the format is {format!r}; pass format='gguf'")
    if not os.path.lexists(target):
        return
    if not (target.is_dir() if WRITERS[format].folder else target.is_file()):
        shape = "folder" if WRITERS[format].folder else "file"
        raise CombsError(f"the {format} format is a {shape}, and {target} exists but is not one; choose another path")
    if target.is_dir():
        if not any(target.iterdir()):
            return
        if not (own := _own_files(target)):
            raise CombsError(f"{target} is not a checkpoint, so it is never replaced; choose another path")
        for path in target.rglob("*"):
            name = path.relative_to(target).as_posix()
            if (path.is_symlink() or not path.is_dir()) and name not in own and not _COMPANIONS.fullmatch(name):
                raise CombsError(
                    f"{target} holds {name}, which is no part of the checkpoint, so the folder is never replaced; "
                    "move that out, or choose another path"
                )
    if not overwrite:
        raise CombsError(f"{target} exists already; to replace it, pass overwrite=True (--overwrite to the command)")


def _check_arrays(params: Params) -> None:
    for leaf in jax.tree.leaves(params.named()):
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise CombsError("these params hold shapes without values; call save outside jit, grad and eval_shape")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise CombsError("these params were donated or deleted; save the ones that the last step returned")
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            raise CombsError(
                "these params span several hosts. Gather them on every process, with jax.experimental.multihost_utils"
                ".process_allgather(params, tiled=True), and save the result on process 0"
            )


def save(
    params: Params,
    path: str | os.PathLike[str],
    *,
    format: str = "orbax",
    tokenizer: Tokenizer | None = None,
    overwrite: bool = False,
) -> None:
    """Writes `params` as they are, with their spec and info, and `tokenizer` if one is given.

    `format` is "orbax", "hf" or "gguf". The checkpoint is written beside `path` and then takes its place in one step,
    so a failure or a kill leaves what was there. A folder that holds other files is never replaced.
    """
    if not isinstance(params, Params):
        raise CombsError(f"save takes the params first and then the path, not a {type(params).__name__}")
    check_tokenizer(tokenizer, params.spec.vocab_size)
    check_fits(params, params.spec)
    _check_arrays(params)
    with atomic.replacing(path, functools.partial(check_destination, format=format, overwrite=overwrite)) as written:
        if WRITERS[format].folder:
            written.mkdir()
        WRITERS[format].write(params, written, tokenizer)
