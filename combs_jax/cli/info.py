"""`combs-jax info`: what a model is and what memory it needs, from its config alone."""

import argparse
import dataclasses
from collections import Counter
from typing import Any

import jax
import numpy as np

from combs_jax.cache import init_cache
from combs_jax.cli.options import add_model_arguments
from combs_jax.convert.loading import describe
from combs_jax.params import ModelInfo, Params, count_params, weight_dtype, weight_table
from combs_jax.spec import ArchSpec
from combs_jax.weights import format_bytes, nbytes

DEFAULT_LENGTH = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--batch", type=int, default=1, help="rows of the cache (default: 1)")
    parser.add_argument("--max-len", type=int, help=f"tokens a row (default: {DEFAULT_LENGTH}, and the whole context)")


def _spec_rows(spec: ArchSpec) -> list[tuple[str, Any]]:
    """The sizes, the switches that are on, and each kind of layer."""
    values = {field.name: (getattr(spec, field.name), field.default) for field in dataclasses.fields(spec)}
    del values["layers"]
    rows = [(name, value) for name, (value, default) in values.items() if value != default]
    return rows + [("layers", f"{count} x {layer}") for layer, count in Counter(spec.layers).items()]


def _memory_rows(spec: ArchSpec, info: ModelInfo, dtype: np.dtype, batch: int, lengths: list[int]) -> list[Any]:
    shapes = {path: jax.ShapeDtypeStruct(leaf.shape, dtype) for path, leaf in weight_table(spec).items()}
    params = Params.from_named(spec, info, shapes)
    rows = [("weights", f"{format_bytes(nbytes(params))} as {dtype}")]
    for length in lengths:
        cache = jax.eval_shape(lambda params, length=length: init_cache(params, batch, length), params)
        size, total = format_bytes(nbytes(cache)), format_bytes(nbytes((params, cache)))
        kind = cache.layers[0].data.dtype
        rows.append(("cache", f"{size} as {kind} for {batch} x {length:,} tokens; {total} with the weights"))
    return rows


def run(args: argparse.Namespace) -> None:
    spec, info = describe(args.model, args.revision)
    usual = sorted({min(DEFAULT_LENGTH, info.context_length), info.context_length})
    rows = [
        ("family", info.family or "custom"),
        ("parameters", f"{count_params(spec):,}"),
        ("context", f"{info.context_length:,} tokens"),
        ("token ids", f"BOS {info.bos_id}, EOS {list(info.eos_ids)}, pad {info.pad_id}"),
        *_spec_rows(spec),
        *_memory_rows(
            spec, info, weight_dtype(args.dtype), args.batch, usual if args.max_len is None else [args.max_len]
        ),
    ]
    for name, value in rows:
        print(f"{name:<18} {value:g}" if isinstance(value, float) else f"{name:<18} {value}")
