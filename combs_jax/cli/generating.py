"""What the `generate` and `chat` commands have in common: their options, and printing an answer as it comes."""

import argparse
import io
import sys
from collections.abc import Iterable
from typing import Any

from combs_jax.cli.options import add_model_arguments, load_params
from combs_jax.generation import Generation
from combs_jax.generation.sampling import sampling_rules
from combs_jax.params import Params

DEFAULT_NEW_TOKENS = 1024
_RULES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--max-new-tokens", type=int, help=f"default: {DEFAULT_NEW_TOKENS}, or what the model's context leaves")
    add("--system", help="a system message")
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--top-k", type=int, help="sample among this many of the likeliest tokens")
    add("--top-p", type=float, help="sample among the likeliest tokens that together have this probability")
    add("--min-p", type=float, help="leave out tokens less likely than this share of the likeliest")
    add("--repetition-penalty", type=float, help="above 1, tokens that were seen become less likely")
    add("--seed", type=int, help="default: another one each run")
    add("--stop", action="append", metavar="TEXT", help="end at this text; may be given several times")
    add("--draft", help="speculate with 'ngram', or with this smaller model")
    add("--cache-dtype", choices=["bfloat16", "float32", "int8"], help="of the KV cache")


def generation_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `generate` that shape its answers. Checked here, before a model is loaded."""
    sampling_rules(*(getattr(args, name) for name in _RULES))
    return {name: getattr(args, name) for name in (*_RULES, "seed", "stop", "cache_dtype")}


def load_draft(args: argparse.Namespace) -> Any:
    return args.draft if args.draft in (None, "ngram") else load_params(args, args.draft)


def opening(args: argparse.Namespace) -> list[dict[str, str]]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def budget(args: argparse.Namespace, params: Params, ids: Any) -> int:
    if args.max_new_tokens is not None:
        return args.max_new_tokens
    return max(min(DEFAULT_NEW_TOKENS, params.info.context_length - len(ids)), 1)


def print_answer(pieces: Iterable[Generation]) -> str:
    """Prints the pieces as they come, and gives their text."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes characters that a terminal's encoding may lack
        sys.stdout.reconfigure(errors="backslashreplace")
    text, count, reason = "", 0, None
    for piece in pieces:
        print(piece.text, end="", flush=True)
        text, count, reason = text + (piece.text or ""), count + len(piece.tokens), piece.finish_reason
    print(flush=True)
    if reason == "length":
        print(f"[stopped at the limit of {count} tokens; see --max-new-tokens]", file=sys.stderr)
    return text
