"""`combs-jax score`: the log-likelihood of each continuation in a JSON Lines file."""

import argparse
import dataclasses
import json
import sys
from typing import Any

from combs_jax.cli.files import read_json_lines
from combs_jax.cli.options import add_model_arguments, load_model
from combs_jax.errors import CombsError
from combs_jax.evaluation.scoring import score_named

FIELDS = ("context", "continuation")
SHOWN = 60  # characters of a continuation in the table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("file", help='lines such as {"context": "2 + 2 =", "continuation": " 4"}; ids may replace text')
    parser.add_argument("--json", action="store_true", help="print each line's object again, with its score added")


def _record(value: Any, where: str) -> dict[str, Any]:
    record = dict(zip(FIELDS, value, strict=True)) if isinstance(value, list) and len(value) == 2 else value
    for field in FIELDS:
        if not isinstance(record, dict) or field not in record:
            raise CombsError(f'{where}: there is no "{field}"; write {{"context": "...", "continuation": "..."}}')
        text = record[field]
        if isinstance(text, str):
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise CombsError(f'{where}: "{field}" is not valid Unicode at character {error.start}') from error
        elif not isinstance(text, list) or any(type(token) is not int for token in text):
            raise CombsError(f'{where}: "{field}" must be a string in quotes, or a list of token ids')
    return record


def run(args: argparse.Namespace) -> None:
    records = {number: _record(value, f"{args.file}, line {number}") for number, value in read_json_lines(args.file)}
    if not records:
        raise CombsError(f"{args.file} is empty; put a context and a continuation on each line")
    params, tokenizer = load_model(args)
    numbers, pairs = list(records), [[record[field] for field in FIELDS] for record in records.values()]
    scores = score_named(params, pairs, tokenizer, lambda index: f"line {numbers[index]} of {args.file}", True)
    if not args.json:
        print(f"{'line':>6} {'logprob':>11} {'tokens':>6}  greedy  continuation")
    for (number, record), result in zip(records.items(), scores, strict=True):
        if args.json:
            print(json.dumps(record | dataclasses.asdict(result)))
        else:
            text, greedy = repr(record["continuation"]), "yes" if result.is_greedy else "no"
            shown = text if len(text) <= SHOWN else text[: SHOWN - 3] + "..."
            print(f"{number:>6} {result.logprob:>11.4f} {len(result.token_logprobs):>6}  {greedy:<6}  {shown}")
    tokens, total = sum(len(result.token_logprobs) for result in scores), sum(result.logprob for result in scores)
    print(
        f"pairs: {len(scores):,}; scored tokens: {tokens:,}; mean logprob a token: {total / max(tokens, 1):.4f}; "
        f"greedy: {sum(result.is_greedy for result in scores):,}",
        file=sys.stderr if args.json else sys.stdout,
    )
