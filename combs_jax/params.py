"""The params pytree, and the one table of shapes from which checks, random weights and sharding derive."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from combs_jax.errors import CombsError
from combs_jax.memory import check_allocation
from combs_jax.spec import MAX_LENGTH, ArchSpec
from combs_jax.weights import Weight, format_bytes, is_weight, nbytes


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """What generation and export need to know beside the mathematics."""

    family: str | None = None
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()
    pad_id: int | None = None
    context_length: int = MAX_LENGTH


class Leaf(NamedTuple):
    """A weight's shape, and the logical name of each axis."""

    shape: tuple[int, ...]
    axes: tuple[str, ...]


@struct.dataclass
class Params:
    """A model's weights, with its spec and info as static data. Matrices are `[out, in]`."""

    embed: Weight
    layers: tuple[dict[str, Any], ...]  # by the names of `layer_table`
    final_norm: Array
    spec: ArchSpec = struct.field(pytree_node=False)
    info: ModelInfo = struct.field(pytree_node=False)
    head: Weight | None = None  # None when tied or absent
    head_bias: Array | None = None
    patches: dict[str, tuple[Any, ...]] | None = None  # what `patch` put at each named activation
    remat: bool = struct.field(pytree_node=False, default=False)  # whether a backward pass computes layers again

    @property
    def dtype(self) -> np.dtype:
        """The dtype of dense weights, and of the activations that are multiplied by them."""
        return self.final_norm.dtype

    def named(self, *, beside_patches: bool = False) -> dict[str, Weight]:
        """The weights by their paths in `weight_table`, such as "embed" and "layers.0.q".

        The weights of a patched model are not all of it, so they go only to a caller that says it knows.
        """
        if self.patches and not beside_patches:
            raise CombsError(
                f"these params are patched at {next(iter(self.patches))}, and a patch is code, which cannot be saved "
                "or converted with the weights. Pass unpatch(params), and patch the result"
            )
        found = {name: getattr(self, name) for name in ("embed", "final_norm", "head", "head_bias")}
        found |= {f"layers.{i}.{name}": w for i, layer in enumerate(self.layers) for name, w in layer.items()}
        return {path: weight for path, weight in found.items() if weight is not None}

    @classmethod
    def from_named(cls, spec: ArchSpec, info: ModelInfo, weights: Mapping[str, Any]) -> "Params":
        layers = tuple(
            {name: weights[f"layers.{i}.{name}"] for name in layer_table(spec)} for i in range(len(spec.layers))
        )
        outer = {path: weight for path, weight in weights.items() if not path.startswith("layers.")}
        return cls(layers=layers, spec=spec, info=info, **outer)

    def with_weights(self, changed: Mapping[str, Any]) -> "Params":
        """These params with other weights at some paths. Patches and static data stay."""
        rebuilt = self.from_named(self.spec, self.info, {**self.named(beside_patches=True), **changed})
        return dataclasses.replace(rebuilt, patches=self.patches, remat=self.remat)

    def __repr__(self) -> str:
        named = self.named(beside_patches=True)
        if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(named)):  # such as labels or shardings
            return f"Params({named})"
        weights = jax.tree.leaves(named, is_leaf=is_weight)
        kinds = sorted({getattr(w, "kind", None) or str(getattr(w, "dtype", "LoRA")) for w in weights})
        notes = f", patched at {len(self.patches)} names" if self.patches else ""
        return (
            f"Params({self.info.family or 'custom'}, {len(self.layers)} layers, {count_params(self.spec):,} "
            f"parameters, {format_bytes(nbytes(named))} of {' + '.join(kinds)}{notes}{', remat' * self.remat})"
        )


def _leaf(spec: ArchSpec, *axes: str) -> Leaf:
    sizes = {
        "vocab": spec.vocab_size,
        "hidden": spec.hidden_size,
        "mlp": spec.intermediate_size,
        "heads": spec.num_heads * spec.head_dim,
        "kv_heads": spec.num_kv_heads * spec.head_dim,
        "head_dim": spec.head_dim,
    }
    return Leaf(tuple(sizes[axis] for axis in axes), axes)


@functools.cache
def layer_table(spec: ArchSpec) -> dict[str, Leaf]:
    """The weights of one layer."""
    axes: dict[str, tuple[str, ...]] = {
        "q": ("heads", "hidden"),
        "k": ("kv_heads", "hidden"),
        "v": ("kv_heads", "hidden"),
        "o": ("hidden", "heads"),
        "gate": ("mlp", "hidden"),
        "up": ("mlp", "hidden"),
        "down": ("hidden", "mlp"),
    }
    axes |= {f"{name}_bias": axes[name][:1] for name in spec.biases if name != "head"}
    if spec.pre_norms:
        axes |= {"attn_norm": ("hidden",), "mlp_norm": ("hidden",)}
    if spec.post_norms:
        axes |= {"attn_out_norm": ("hidden",), "mlp_out_norm": ("hidden",)}
    if spec.qk_norm:
        axes |= {f"{name}_norm": ("head_dim",) if spec.qk_norm == "head" else axes[name][:1] for name in "qk"}
    return {name: _leaf(spec, *names) for name, names in axes.items()}


def weight_table(spec: ArchSpec) -> dict[str, Leaf]:
    """Every weight of the model, by path."""
    table = {"embed": _leaf(spec, "vocab", "hidden")}
    table |= {f"layers.{i}.{name}": leaf for i in range(len(spec.layers)) for name, leaf in layer_table(spec).items()}
    table["final_norm"] = _leaf(spec, "hidden")
    if spec.head == "separate":
        table["head"] = table["embed"]
    if "head" in spec.biases:
        table["head_bias"] = _leaf(spec, "vocab")
    return table


def count_params(spec: ArchSpec) -> int:
    return sum(math.prod(leaf.shape) for leaf in weight_table(spec).values())


def _check_spec(spec: Any) -> None:
    if not isinstance(spec, ArchSpec):
        raise CombsError(f"spec must be an ArchSpec, not a {type(spec).__name__}")


def check_key(key: Any) -> None:
    if not isinstance(key, jax.Array | np.ndarray):
        raise CombsError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}")


def resolve_spec(params: Params, spec: ArchSpec | None = None) -> ArchSpec:
    """The spec to run, with a user's arguments checked."""
    if not isinstance(params, Params):
        raise CombsError(f"params must come from load, from_tensors or init_params, not be a {type(params).__name__}")
    if spec is None or spec is params.spec:
        return params.spec
    check_fits(params, spec)
    return spec


def check_fits(params: Params, spec: ArchSpec) -> None:
    """Refuses a spec that describes other weights than these."""
    _check_spec(spec)
    have = {path: tuple(weight.shape) for path, weight in params.named(beside_patches=True).items()}
    for path, leaf in weight_table(spec).items():
        if have.get(path) != leaf.shape:
            raise CombsError(f"the spec needs {path} of shape {leaf.shape}, but the params hold {have.get(path)}")


def weight_dtype(dtype: DTypeLike | None) -> np.dtype:
    """The dtype that a user asked for, bfloat16 by default."""
    name = getattr(dtype, "__name__", str(dtype or "bfloat16"))
    if name not in ("bfloat16", "float32"):
        reason = " (float16 overflows in some models, so float16 files load as one of these)" * (name == "float16")
        raise CombsError(f"dtype must be bfloat16 or float32, not {name}{reason}")
    return jnp.dtype(name)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(key: PRNGKeyArray, index: int, mean: float, std: float, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return (mean + std * jax.random.normal(jax.random.fold_in(key, index), shape)).astype(dtype)


def random_weight(
    spec: ArchSpec, path: str, shape: tuple[int, ...], key: PRNGKeyArray, index: int, dtype: np.dtype
) -> Array:
    """The `index`th weight of a random model, scaled so that activations stay near unit size."""
    if len(shape) == 2:
        return _normal(key, index, 0.0, shape[1] ** -0.5, shape, dtype)
    return _normal(key, index, 1 - spec.norm_offset if path.endswith("norm") else 0.0, 0.1, shape, dtype)


def init_params(spec: ArchSpec, key: PRNGKeyArray, *, dtype: DTypeLike | None = None) -> Params:
    """Random weights, made on the device."""
    _check_spec(spec)
    check_key(key)
    dtype = weight_dtype(dtype)
    check_allocation("these weights", count_params(spec) * dtype.itemsize, key, "Choose smaller sizes")
    table = enumerate(weight_table(spec).items())
    weights = {path: random_weight(spec, path, leaf.shape, key, index, dtype) for index, (path, leaf) in table}
    return Params.from_named(spec, ModelInfo(), weights)
