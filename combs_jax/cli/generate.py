"""`combs-jax generate`: one prompt, streamed, or a JSON Lines file of them."""

import argparse
import dataclasses
import hashlib
import json
import re
import sys
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from combs_jax.cli import generating
from combs_jax.cli.answers import open_answers
from combs_jax.cli.files import read_json_lines
from combs_jax.cli.options import load_model
from combs_jax.errors import CombsError, whole_number
from combs_jax.generation.api import start
from combs_jax.generation.requests import encode_prompts
from combs_jax.text import Tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_generation_arguments(parser)
    add = parser.add_argument
    # With nargs="?", argparse would refuse a prompt that comes after an option.
    add("prompt", metavar="[prompt]", help="the text to answer or continue; - reads standard input").required = False
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add("--input", metavar="FILE", help='JSON Lines, each a string or an object with "prompt" or "messages"')
    add("--output", metavar="FILE", help="where the answers to --input go; a run goes on from what is there")
    add("-n", "--n", type=int, default=1, help="answers to each line of --input")
    add("--logprobs", action="store_true", help="add each token's log-probability to the answers to --input")
    add("--batch-size", type=int, help="the most sequences at a time (default: by free memory)")


def _framed(prompt: Any, args: argparse.Namespace, tokenizer: Tokenizer) -> Any:
    """Text as a user's message, where the model has a chat template. Messages without a system one get `--system`."""
    if isinstance(prompt, str) and not args.raw and (tokenizer.chat_template or args.system is not None):
        prompt = [{"role": "user", "content": prompt}]
    is_chat = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
    return generating.opening(args) + prompt if is_chat and prompt[0].get("role") != "system" else prompt


def _parse(record: Any) -> tuple[Any, int | None]:
    """A line's prompt, and its own `max_new_tokens`."""
    fields = record if isinstance(record, dict) else {"prompt": record}
    given = [fields[key] for key in ("prompt", "messages") if fields.get(key) is not None]
    if len(given) != 1 or not isinstance(given[0], str | list):
        found = f"; its keys are {', '.join(map(json.dumps, record))}" if isinstance(record, dict) and record else ""
        raise CombsError(f'expected a string, or an object with either "prompt" (text or ids) or "messages"{found}')
    limit = fields.get("max_new_tokens")
    if isinstance(limit, float) and limit.is_integer():  # as a data frame writes a column with gaps
        limit = int(limit)
    return given[0], None if limit is None else whole_number("max_new_tokens", limit, 0)


def _answer_file(args: argparse.Namespace, options: dict[str, Any]) -> None:
    lines, parsed = read_json_lines(args.input), []
    for number, record in lines:
        try:
            parsed.append(_parse(record))
        except CombsError as error:
            raise CombsError(f"{args.input}, line {number}: {error}") from error
    inputs = [record for _, record in lines]
    options |= {"n": whole_number("n", args.n, 1), "logprobs": args.logprobs}
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model
    shaping = [model, args.revision, args.dtype, args.raw, args.system, args.max_new_tokens, options]
    settings = hashlib.sha256(json.dumps(shaping).encode()).hexdigest()[:12]

    def answers(done: Container[tuple[int, int]]) -> Iterator[dict[str, Any]]:
        params, tokenizer = load_model(args)
        given: Any = options | {"draft": generating.load_draft(args), "batch_size": args.batch_size}
        try:
            rows = encode_prompts(params, [_framed(prompt, args, tokenizer) for prompt, _ in parsed], tokenizer)
            limits = [
                generating.budget(args, params, ids) if limit is None else limit
                for ids, (_, limit) in zip(rows, parsed, strict=True)
            ]
            for result in start(params, rows, tokenizer, limits, given.pop("temperature"), given, skip=done):
                fields = {name: value for name, value in dataclasses.asdict(result).items() if value is not None}
                heading = {"index": result.index, "sample": result.sample, "text": result.text}
                yield heading | fields | {"input": inputs[result.index], "settings": settings}
        except CombsError as error:
            if about := re.match(r"prompt (\d+)", str(error)):
                raise CombsError(f"{args.input}, line {lines[int(about[1])][0]}: {error}") from error
            raise

    if args.output is None:
        early, printed = {}, 0
        for answer in answers(()):
            early[answer["index"] * args.n + answer["sample"]] = answer
            while printed in early:
                print(json.dumps(early.pop(printed)), flush=True)
                printed += 1
        return
    with open_answers(args.output, inputs, settings) as file:
        if done := set(file.places):
            print(f"{args.output} holds {len(done):,} of {len(inputs) * args.n:,} answers already", file=sys.stderr)
        for answer in answers(done) if len(done) < len(inputs) * args.n else ():
            file.add(answer)


def run(args: argparse.Namespace) -> None:
    if (args.prompt is None) == (args.input is None):
        raise CombsError("give either a prompt, or --input with a file of prompts")
    if args.raw and args.system is not None:
        raise CombsError("--system needs the chat template, which --raw leaves out")
    options = generating.generation_options(args)
    if args.input is not None:
        return _answer_file(args, options)
    if args.output is not None or args.n != 1 or args.logprobs:
        raise CombsError("--output, -n and --logprobs go with --input")
    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    params, tokenizer = load_model(args)
    (ids,) = encode_prompts(params, [_framed(text, args, tokenizer)], tokenizer)
    given: Any = options | {"draft": generating.load_draft(args)}
    limit, temperature = generating.budget(args, params, ids), given.pop("temperature")
    generating.print_answer(start(params, [ids], tokenizer, limit, temperature, given, streaming=True, only_call=True))
