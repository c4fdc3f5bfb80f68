"""`combs-jax info`: what a model is and what memory it needs, without reading its weights."""

import argparse
import dataclasses
from collections import Counter
from typing import Any

import jax

from combs_jax.cache import init_cache
from combs_jax.cli.options import add_model_arguments
from combs_jax.convert.gguf.files import GgufSource, is_gguf, local_file, open_source
from combs_jax.convert.loading import describe
from combs_jax.params import Params, count_params, weight_dtype, weight_table
from combs_jax.quant import Packed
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


def _abstract_params(args: argparse.Namespace) -> Params:
    """The shapes and dtypes of the weights: packed where a GGUF file's are, unless --no-packed is given."""
    kinds: dict[str, str | None] = {}
    lone_config = (path := local_file(args.model)) and not is_gguf(path)
    if not lone_config and isinstance(found := open_source(args.model, args.revision), GgufSource):
        from combs_jax.convert.gguf.reader import read_plan

        spec, info, stored = read_plan(found)
        kinds = {} if args.packed is False else {name: tensor.kind for name, tensor in stored.items()}
    else:
        spec, info = describe(args.model, args.revision)

    def abstract(shape: tuple[int, ...], kind: str | None) -> Any:
        return Packed.abstract(kind, shape) if kind else jax.ShapeDtypeStruct(shape, weight_dtype(args.dtype))

    shapes = {name: abstract(leaf.shape, kinds.get(name)) for name, leaf in weight_table(spec).items()}
    return Params.from_named(spec, info, shapes)


def _weights_row(params: Params) -> tuple[str, str]:
    text = f"{format_bytes(count_params(params.spec) * params.dtype.itemsize)} as {params.dtype}"
    if kinds := sorted({weight.kind for weight in params.named().values() if isinstance(weight, Packed)}):
        text = f"{format_bytes(nbytes(params))} packed as {' + '.join(kinds)}; unpacked, {text}"
    return "weights", text


def _cache_row(params: Params, batch: int, length: int) -> tuple[str, str]:
    cache = jax.eval_shape(lambda params: init_cache(params, batch, length), params)
    size, total = format_bytes(nbytes(cache)), format_bytes(nbytes((params, cache)))
    return "cache", f"{size} as {cache.layers[0].data.dtype} for {batch} x {length:,} tokens; {total} with the weights"


def run(args: argparse.Namespace) -> None:
    params = _abstract_params(args)
    spec, info = params.spec, params.info
    usual = sorted({min(DEFAULT_LENGTH, info.context_length), info.context_length})
    rows = [
        ("family", info.family or "custom"),
        ("parameters", f"{count_params(spec):,}"),
        ("context", f"{info.context_length:,} tokens"),
        ("token ids", f"BOS {info.bos_id}, EOS {list(info.eos_ids)}, pad {info.pad_id}"),
        *_spec_rows(spec),
        _weights_row(params),
        *(_cache_row(params, args.batch, length) for length in (usual if args.max_len is None else [args.max_len])),
    ]
    for name, value in rows:
        print(f"{name:<18} {value:g}" if isinstance(value, float) else f"{name:<18} {value}")
