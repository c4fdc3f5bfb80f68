"""LoRA as a transformation of params: float32 factors beside dense or packed weights."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from combs_jax.errors import CombsError, whole_number
from combs_jax.kernels.matmul import contract
from combs_jax.params import Params, check_key, resolve_spec
from combs_jax.quant import Packed
from combs_jax.research.arguments import expand
from combs_jax.sharding.programs import program
from combs_jax.sharding.weights import remade
from combs_jax.spec import PROJECTIONS, ArchSpec
from combs_jax.weights import LowRank

MAX_RANK = 2**14


def adaptable(spec: ArchSpec) -> list[str]:
    """The paths of the weights that can take an adapter."""
    return [f"layers.{i}.{name}" for i in range(len(spec.layers)) for name in PROJECTIONS]


def lora_scale(alpha: Any, rank: int, rslora: bool) -> float:
    if isinstance(alpha, bool) or not isinstance(alpha, int | float | np.number) or not math.isfinite(alpha):
        raise CombsError(f"LoRA's alpha must be a number, not {alpha!r}")
    return float(alpha) / (math.sqrt(rank) if rslora else rank)


def adapters(params: Params) -> dict[str, LowRank]:
    """The adapted weights by path; there must be some."""
    resolve_spec(params)
    found = {path: w for path, w in params.named(beside_patches=True).items() if isinstance(w, LowRank)}
    if not found:
        raise CombsError("these params hold no LoRA adapter; give them one with add_lora or load_lora")
    return found


def attach(params: Params, factors: Mapping[str, tuple[Array, Array, float]]) -> Params:
    """Params with `(a, b, scale)` over the weight at each path."""
    weights, adapted = params.named(beside_patches=True), {}
    for path, parts in factors.items():
        if isinstance(base := weights[path], LowRank):
            raise CombsError(
                f"{path} holds a LoRA adapter already; call merge_lora first, or start from the base model"
            )
        adapted[path] = LowRank(base, *parts)
    return remade(params, adapted.items())


@functools.partial(jax.jit, static_argnums=(2, 3))
def _new_factors(key: PRNGKeyArray, index: int, shape: tuple[int, ...], rank: int) -> tuple[Array, Array]:
    (out, width), key = shape, jax.random.fold_in(key, index)
    a = jax.random.uniform(key, (rank, width), jnp.float32, -(width**-0.5), width**-0.5)
    return a, jnp.zeros((out, rank), jnp.float32)


def add_lora(
    params: Params,
    key: PRNGKeyArray,
    *,
    rank: int = 8,
    alpha: float | None = None,
    targets: str | Iterable[str] = PROJECTIONS,
    rslora: bool = False,
) -> Params:
    """Params with a new adapter, which changes nothing until it is trained.

    A target is a projection of every layer, such as "q", or of one, such as "layers.3.q". The update is scaled by
    `alpha / rank`, or by `alpha / sqrt(rank)` with `rslora`; `alpha` defaults to `rank`.
    """
    valid = adaptable(resolve_spec(params))
    check_key(key)
    rank = whole_number("rank", rank, 1, MAX_RANK)
    scale = lora_scale(rank if alpha is None else alpha, rank, rslora)
    targets = [targets] if isinstance(targets, str) else targets
    paths = expand([f"layers.*.{name}" if name in PROJECTIONS else name for name in targets], valid, "LoRA target")
    if not paths:
        raise CombsError(f"targets is empty; choose from {', '.join(PROJECTIONS)}")
    weights, numbers = params.named(beside_patches=True), {path: index for index, path in enumerate(valid)}
    new = {path: _new_factors(key, numbers[path], weights[path].shape, rank) for path in paths}
    return attach(params, {path: (a, b, scale) for path, (a, b) in new.items()})


def lora_factors(params: Params) -> dict[str, dict[str, Array]]:
    """What LoRA trains, as `{path: {"a": [rank, in], "b": [out, rank]}}`: a pytree for `jax.grad` and optax."""
    return {path: {"a": w.a, "b": w.b} for path, w in adapters(params).items()}


def with_factors(params: Params, factors: Mapping[str, Mapping[str, Array]]) -> Params:
    """The params with these factors, from `lora_factors`, in place of their own."""
    held, changed = adapters(params), {}
    if not isinstance(factors, Mapping):
        raise CombsError(f"factors must be a dict like that of lora_factors, not a {type(factors).__name__}")
    for path, pair in factors.items():
        old = held.get(path)
        if old is None or jax.tree.map(jnp.shape, pair) != {"a": old.a.shape, "b": old.b.shape}:
            raise CombsError(f"the factors at {path} do not fit these params' adapter; start from lora_factors(params)")
        changed[path] = dataclasses.replace(old, a=pair["a"], b=pair["b"])
    return params.with_weights(changed)


@program(static_argnums=1)
def _merged(w: LowRank, dtype: np.dtype) -> Array:
    base = w.base.unpack() if isinstance(w.base, Packed) else w.base.astype(jnp.float32)
    return (base + w.scale * contract("or,ri->oi", w.b, w.a)).astype(dtype)


def merge_lora(params: Params) -> Params:
    """Params with the adapter added into the weights. Those weights become dense, in the params' dtype."""
    return remade(params, ((path, _merged(w, params.dtype)) for path, w in adapters(params).items()))
