"""`combs-jax info`: what a model is and what memory it needs, without reading its weights."""

import argparse
import dataclasses
from collections import Counter
from typing import Any

import jax

from combs_jax.cache import Cache, init_cache
from combs_jax.cli.options import add_model_arguments
from combs_jax.convert.fit import abstract_weights
from combs_jax.convert.gguf.files import GgufSource, is_gguf, local_file, open_source
from combs_jax.convert.loading import describe
from combs_jax.params import Params, count_params, weight_dtype
from combs_jax.quant import Packed
from combs_jax.sharding.meshes import parts
from combs_jax.sharding.weights import device_bytes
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
    kinds: dict[str, str] = {}
    lone_config = (path := local_file(args.model)) and not is_gguf(path)
    if not lone_config and isinstance(found := open_source(args.model, args.revision), GgufSource):
        from combs_jax.convert.gguf.reader import read_plan

        spec, info, _ = plan = read_plan(found)
        kinds = {} if args.packed is False else plan.kinds
    else:
        spec, info = describe(args.model, args.revision)
    return Params.from_named(spec, info, abstract_weights(spec, weight_dtype(args.dtype), kinds))


def _weights_row(params: Params) -> tuple[str, str]:
    text = f"{format_bytes(count_params(params.spec) * params.dtype.itemsize)} as {params.dtype}"
    if kinds := sorted({weight.kind for weight in params.named().values() if isinstance(weight, Packed)}):
        text = f"{format_bytes(nbytes(params))} packed as {' + '.join(kinds)}; unpacked, {text}"
    return "weights", text


def _abstract_cache(params: Params, batch: int, length: int) -> Cache:
    return jax.eval_shape(lambda params: init_cache(params, batch, length), params)


def _cache_row(params: Params, batch: int, length: int) -> tuple[str, str]:
    cache = _abstract_cache(params, batch, length)
    size, total = format_bytes(nbytes(cache)), format_bytes(nbytes((params, cache)))
    return "cache", f"{size} as {cache.layers[0].data.dtype} for {batch} x {length:,} tokens; {total} with the weights"


def _mesh_row(params: Params, shape: dict[str, int], batch: int, length: int) -> tuple[str, str]:
    mesh = jax.sharding.AbstractMesh(tuple(shape.values()), tuple(shape))
    cache = nbytes(_abstract_cache(params, batch, length).layers)
    cache //= parts(mesh, "rows", batch) * parts(mesh, "kv_heads", params.spec.num_kv_heads)
    weights = format_bytes(device_bytes(params.spec, params.named(), mesh))
    return "each device", f"{weights} of weights, and {format_bytes(cache)} of cache for {batch} x {length:,} tokens"


def run(args: argparse.Namespace) -> None:
    params = _abstract_params(args)
    spec, info = params.spec, params.info
    usual = sorted({min(DEFAULT_LENGTH, info.context_length), info.context_length})
    lengths = usual if args.max_len is None else [args.max_len]
    rows = [
        ("family", info.family or "custom"),
        ("parameters", f"{count_params(spec):,}"),
        ("context", f"{info.context_length:,} tokens"),
        ("token ids", f"BOS {info.bos_id}, EOS {list(info.eos_ids)}, pad {info.pad_id}"),
        *_spec_rows(spec),
        _weights_row(params),
        *(_cache_row(params, args.batch, length) for length in lengths),
        *(_mesh_row(params, args.mesh, args.batch, length) for length in lengths if args.mesh),
    ]
    for name, value in rows:
        print(f"{name:<18} {value:g}" if isinstance(value, float) else f"{name:<18} {value}")
