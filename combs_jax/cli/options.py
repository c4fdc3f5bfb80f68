"""The options by which every command names and loads its model."""

import argparse

from combs_jax.convert import load, load_tokenizer
from combs_jax.params import Params
from combs_jax.text import Tokenizer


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


def load_params(args: argparse.Namespace, source: str | None = None) -> Params:
    """The command's model, or another `source` loaded in the same way."""
    return load(source or args.model, dtype=args.dtype, packed=args.packed, revision=None if source else args.revision)


def load_model(args: argparse.Namespace) -> tuple[Params, Tokenizer]:
    tokenizer = load_tokenizer(args.model, revision=args.revision)  # first: it fails sooner
    return load_params(args), tokenizer
