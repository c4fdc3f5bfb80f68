"""`combs-jax chat`: a conversation in the terminal, which keeps its cache between turns."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from combs_jax.cli import generating
from combs_jax.cli.options import load_model
from combs_jax.errors import CombsError
from combs_jax.generation import PromptCache, stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_generation_arguments(parser)


def _lines() -> Iterator[str]:
    if typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and a history)
        print("/reset starts a new conversation; /exit or Ctrl-D ends.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while (line := input("> " if typed else "").strip()) != "/exit":
            if line:
                yield line


def run(args: argparse.Namespace) -> None:
    options = generating.generation_options(args)
    params, tokenizer = load_model(args)
    if tokenizer.chat_template is None:
        raise CombsError(f"{args.model} has no chat template; use its instruct version, or the generate command")
    options |= {"draft": generating.load_draft(args), "prompt_cache": PromptCache()}
    messages = generating.opening(args)
    for line in _lines():
        if line == "/reset":
            messages = generating.opening(args)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            ids = tokenizer.chat(asked)
            limit = generating.budget(args, params, ids)
            answer = generating.print_answer(
                stream(params, [ids], tokenizer=tokenizer, max_new_tokens=limit, **options)
            )
        except CombsError as error:
            if not sys.stdin.isatty():
                raise
            print(f"{error}\nThat message was left out. /reset starts a new conversation.", file=sys.stderr)
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]
