"""The options by which every command names and loads its model."""

import argparse
import math
import re

import jax
from jax.sharding import Mesh

from combs_jax.convert import load, load_tokenizer
from combs_jax.errors import CombsError
from combs_jax.params import Params
from combs_jax.text import Tokenizer


def _mesh_shape(text: str) -> dict[str, int]:
    axes = [re.fullmatch(r" *(data|model) *= *([1-9][0-9]{0,4}) *", part) for part in text.split(",")]
    if len(shape := {axis[1]: int(axis[2]) for axis in axes if axis}) != len(axes):
        raise argparse.ArgumentTypeError(f"expected sizes such as data=2,model=4 or model=8, not {text!r}")
    return shape


def add_model_arguments(
    parser: argparse.ArgumentParser,
    *,
    dtype: str = "bfloat16, or as saved with Orbax",
    packed: str = "on accelerators, on CPU when memory is short, and as saved with Orbax",
) -> None:
    """`dtype` and `packed` describe the command's defaults."""
    parser.add_argument("model", help="a hub id, a folder, a .gguf file, or org/repo:Q4_K_M")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help=f"of the weights (default: {dtype})")
    parser.add_argument(
        "--packed", action=argparse.BooleanOptionalAction, help=f"keep quantized weights so (default: {packed})"
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--mesh", type=_mesh_shape, help="split the work among devices, such as data=2,model=4")


def make_mesh(shape: dict[str, int] | None) -> Mesh | None:
    if shape and (count := math.prod(shape.values())) > jax.device_count():
        raise CombsError(f"--mesh needs {count} devices, and JAX sees {jax.device_count()}")
    return jax.make_mesh(tuple(shape.values()), tuple(shape)) if shape else None


def load_params(args: argparse.Namespace, source: str | None = None) -> Params:
    """The command's model, or another `source` loaded in the same way."""
    revision, mesh = None if source else args.revision, make_mesh(args.mesh)
    return load(source or args.model, dtype=args.dtype, packed=args.packed, mesh=mesh, revision=revision)


def load_model(args: argparse.Namespace) -> tuple[Params, Tokenizer]:
    tokenizer = load_tokenizer(args.model, revision=args.revision)  # first: it fails sooner
    return load_params(args), tokenizer
