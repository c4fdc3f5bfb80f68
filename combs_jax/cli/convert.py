"""`combs-jax convert`: a checkpoint and its tokenizer, in another format."""

import argparse
import sys

from combs_jax.cli.options import add_model_arguments, load_params
from combs_jax.convert.atomic import destination
from combs_jax.convert.loading import exact_dtype, find_tokenizer
from combs_jax.convert.saving import WRITERS, check_destination, save
from combs_jax.errors import CombsError
from combs_jax.quant.rounding import SIMPLE_KINDS
from combs_jax.quantization import quantize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, dtype="whichever rounds nothing", packed="yes, unless --dtype is given")
    parser.add_argument("output", help="the folder or .gguf file to write")
    parser.add_argument(
        "--format", choices=list(WRITERS), help="(default: gguf for a name that ends in .gguf, else orbax)"
    )
    parser.add_argument("--quantize", type=str.lower, choices=SIMPLE_KINDS, help="pack every matrix as this type")
    parser.add_argument("--no-tokenizer", action="store_true", help="write the weights alone")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")


def run(args: argparse.Namespace) -> None:
    chosen = args.format or ("gguf" if args.output.lower().endswith(".gguf") else "orbax")
    if args.quantize and chosen == "hf":
        raise CombsError("the hf format holds no packed weights; --quantize needs gguf or orbax")
    check_destination(destination(args.output), chosen, args.overwrite)  # before a long load
    tokenizer = None if args.no_tokenizer else find_tokenizer(args.model, args.revision)
    if tokenizer is None and not args.no_tokenizer:
        print(f"{args.model} has no tokenizer, so {args.output} gets none", file=sys.stderr)
    if args.packed is None:  # on every backend, packed weights stay as they are unless a dtype is asked for
        args.packed = args.dtype is None
    if args.dtype is None:
        args.dtype = exact_dtype(args.model, args.revision, args.packed and chosen != "hf")
        if args.dtype:
            print("Dense weights will be float32, which rounds nothing; --dtype bfloat16 halves them", file=sys.stderr)
    params = load_params(args)
    if args.quantize:
        params = quantize(params, args.quantize)
    save(params, args.output, format=chosen, tokenizer=tokenizer, overwrite=args.overwrite)
    print(f"Wrote {args.output} as {chosen}, from {params}")
