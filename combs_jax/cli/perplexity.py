"""`combs-jax perplexity`: how well a model predicts text files, and how far it is from a reference model."""

import argparse
import dataclasses
import json
import math
from typing import Any

from combs_jax.cli.files import read_text
from combs_jax.cli.options import add_model_arguments, load_model, load_params
from combs_jax.errors import CombsError
from combs_jax.evaluation import Perplexity, compare, perplexity

MEASURES = {"per_token": "perplexity per token", "per_word": "perplexity per word", "bits_per_byte": "bits per byte"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("files", nargs="+", metavar="file", help="UTF-8 text; each file is one document")
    parser.add_argument(
        "--window", type=int, help="tokens read at once (default: 2048, or the model's context if less)"
    )
    parser.add_argument("--stride", type=int, help="tokens by which the window advances (default: the window)")
    parser.add_argument("--reference", metavar="MODEL", help="also give KL divergence and top-1 agreement with this")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def _fields(result: Perplexity) -> dict[str, Any]:
    return {name: None if value == math.inf else value for name, value in dataclasses.asdict(result).items()}


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.6g}"


def run(args: argparse.Namespace) -> None:
    texts = [read_text(path) for path in args.files]
    if not any(texts):
        raise CombsError(f"there is no text in {', '.join(args.files)}")
    params, tokenizer = load_model(args)
    options = {"tokenizer": tokenizer, "window": args.window, "stride": args.stride}
    comparison = compare(load_params(args, args.reference), params, texts, **options) if args.reference else None
    result = comparison.other if comparison else perplexity(params, texts, **options)
    if args.json:
        fields = _fields(result)
        if comparison:
            fields |= {"kl_divergence": comparison.kl_divergence, "top1_agreement": comparison.top1_agreement}
            fields["reference"] = _fields(comparison.reference)
        print(json.dumps(fields))
        return
    print(
        f"{result.tokens:,} tokens, {result.words:,} words, {result.bytes:,} bytes; "
        f"window {result.window:,}, stride {result.stride:,}"
    )
    for name, label in MEASURES.items():
        beside = f" (reference: {_figure(getattr(comparison.reference, name))})" if comparison else ""
        print(f"{label:<22}{_figure(getattr(result, name))}{beside}")
    if comparison:
        print(f"{'KL divergence':<22}{comparison.kl_divergence:.4g} nats a token")
        print(f"{'top-1 agreement':<22}{comparison.top1_agreement:.2%}")
