"""The options by which every command names and loads its model."""

import argparse

from combs_jax.convert import load, load_tokenizer
from combs_jax.params import Params
from combs_jax.text import Tokenizer


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id, a folder, a .gguf file, or org/repo:Q4_K_M")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="of the weights (default: bfloat16)")
    parser.add_argument(
        "--packed",
        action=argparse.BooleanOptionalAction,
        help="keep a GGUF file's weights quantized (default: on accelerators, and on CPU when memory is short)",
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def load_params(args: argparse.Namespace, source: str | None = None) -> Params:
    """The command's model, or another `source` loaded in the same way."""
    return load(source or args.model, dtype=args.dtype, packed=args.packed, revision=None if source else args.revision)


def load_model(args: argparse.Namespace) -> tuple[Params, Tokenizer]:
    tokenizer = load_tokenizer(args.model, revision=args.revision)  # first: it fails sooner
    return load_params(args), tokenizer
