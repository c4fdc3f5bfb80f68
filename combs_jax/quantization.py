"""Packing and unpacking a whole model."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from combs_jax.errors import CombsError
from combs_jax.params import ModelInfo, Params, random_weight, resolve_spec, weight_dtype, weight_table
from combs_jax.quant import Packed
from combs_jax.quant.mixes import choose_kind
from combs_jax.quant.random import random_packed
from combs_jax.quant.rounding import SIMPLE_KINDS, round_to
from combs_jax.sharding.programs import Program
from combs_jax.sharding.weights import remade
from combs_jax.spec import ArchSpec
from combs_jax.weights import LowRank, Weight

_unpack = Program(Packed.unpack, static_argnums=1)
_round = Program(round_to, static_argnums=1)


def matrix_kinds(spec: ArchSpec, mix: str) -> dict[str, str]:
    """The type of each matrix that `mix` packs, by path. `mix` is one type, or a mix such as "q4_k_m"."""
    kinds = {}
    for path, (shape, _) in weight_table(spec).items():
        *place, name = path.split(".")
        name = "head" if name == "embed" and spec.head == "tied" else name
        layer = int(place[1]) if place else 0
        if len(shape) == 2 and (kind := choose_kind(mix.lower(), name, shape[1], layer, len(spec.layers))):
            kinds[path] = kind
    return kinds


def _with_bases(params: Params, change: Callable[[str, Any], Any]) -> Params:
    """`params` with `change(path, weight)` for each weight. A LoRA adapter stays, over its changed base."""

    def changed(path: str, weight: Weight) -> Weight:
        if isinstance(weight, LowRank):
            return dataclasses.replace(weight, base=change(path, weight.base))
        return change(path, weight)

    return remade(params, ((path, changed(path, weight)) for path, weight in params.named(beside_patches=True).items()))


def quantize(params: Params, kind: str) -> Params:
    """`params` with every matrix packed as `kind`: "q8_0", "q5_1", "q5_0", "q4_1" or "q4_0".

    A matrix whose width is not a multiple of 32 stays dense, as do norms, biases and LoRA adapters. Patches stay.
    """
    if not isinstance(kind, str) or kind.lower() not in SIMPLE_KINDS:
        raise CombsError(
            f"quantize writes {', '.join(SIMPLE_KINDS)}, not {kind!r}. For K-quants, save the model as GGUF, "
            "run llama.cpp's llama-quantize on the file, and load the result"
        )
    if not (kinds := matrix_kinds(resolve_spec(params), kind)):
        raise CombsError("no matrix of this model can be packed: its width must be a multiple of 32")

    def pack(path: str, weight: Any) -> Any:
        if path not in kinds or (isinstance(weight, Packed) and weight.kind == kinds[path]):
            return weight
        return _round(_unpack(weight, "float32") if isinstance(weight, Packed) else weight, kinds[path])

    return _with_bases(params, pack)


def dequantize(params: Params) -> Params:
    """`params` with every packed matrix dense, in `params.dtype`."""
    resolve_spec(params)
    return _with_bases(params, lambda _, w: _unpack(w, params.dtype) if isinstance(w, Packed) else w)


def random_quantized(spec: ArchSpec, key: PRNGKeyArray, mix: str, dtype: DTypeLike | None = None) -> Params:
    """Random packed weights, made on the device. `mix` is one type, or one of llama.cpp's mixes such as "q4_k_m"."""
    dtype, kinds = weight_dtype(dtype), matrix_kinds(spec, mix)
    weights: dict[str, Weight] = {}
    for index, (path, (shape, _)) in enumerate(weight_table(spec).items()):
        if path in kinds:
            weights[path] = random_packed(key, index, kinds[path], shape)
        else:
            weights[path] = random_weight(spec, path, shape, key, index, dtype)
    return Params.from_named(spec, ModelInfo(), weights)
