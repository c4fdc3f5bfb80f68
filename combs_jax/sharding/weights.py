"""Where each weight lies on a mesh. The `model` axis splits matrices, and each replica along `data` holds them all."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from combs_jax.params import Leaf, Params, resolve_spec, weight_table
from combs_jax.quant import Packed
from combs_jax.sharding.meshes import AnyMesh, check_mesh, mesh_of, partition, placed
from combs_jax.spec import ArchSpec
from combs_jax.weights import LowRank, nbytes


def _split(spec: ArchSpec, leaf: Leaf | None, weight: Any, mesh: AnyMesh) -> PartitionSpec:
    """A matrix is cut between heads and between packed blocks, or not at all. Vectors and LoRA factors stay whole."""
    if leaf is None or len(leaf.shape) != 2:
        return PartitionSpec()
    grains = [spec.head_dim if axis.endswith("heads") else 1 for axis in leaf.axes]
    grains[1] = math.lcm(grains[1], weight.format.block if isinstance(weight, Packed) else 1)
    found = partition(mesh, leaf.axes, [size // grain for size, grain in zip(leaf.shape, grains, strict=True)])
    # Columns that do not divide leave the rows, at the price of gathering the product's input.
    return partition(mesh, leaf.axes[1:], leaf.shape) if leaf.axes[0] == "hidden" and not found else found


def splits(spec: ArchSpec, weights: Mapping[str, Any], mesh: AnyMesh) -> dict[str, PartitionSpec]:
    """How the arrays of each dense or packed weight are split, by its path. The weights may be abstract."""
    table = weight_table(spec)
    return {path: _split(spec, table.get(path), weight, mesh) for path, weight in weights.items()}


def device_bytes(spec: ArchSpec, weights: Mapping[str, Any], mesh: AnyMesh) -> int:
    """What each device of the mesh holds of these weights."""
    pieces = {
        path: math.prod(mesh.shape[name] for name in split if name)
        for path, split in splits(spec, weights, mesh).items()
    }
    return sum(nbytes(weight) // pieces[path] for path, weight in weights.items())


def _with_placed(params: Params, changed: Iterable[tuple[str, Any]], mesh: AnyMesh) -> Params:
    table = weight_table(params.spec)

    def one(weight: Any, leaf: Leaf | None) -> Any:
        if isinstance(weight, LowRank):
            a, b = one(weight.a, None), one(weight.b, None)
            return dataclasses.replace(weight, base=one(weight.base, leaf), a=a, b=b)
        return placed(weight, mesh, _split(params.spec, leaf, weight, mesh))

    return params.with_weights({path: one(weight, table[path]) for path, weight in changed})


def shard(params: Params, mesh: Mesh) -> Params:
    """The params on `mesh`, as `load(..., mesh=mesh)` would give them. They may come from another mesh."""
    resolve_spec(params)
    check_mesh(mesh)
    return _with_placed(params, params.named(beside_patches=True).items(), mesh)


def remade(params: Params, changed: Iterable[tuple[str, Any]]) -> Params:
    """`params` with other weights at some paths. On a mesh, each is split before the next is asked for."""
    mesh = mesh_of(params)
    return params.with_weights(dict(changed)) if mesh is None else _with_placed(params, changed, mesh)


def on_host(weight: Any) -> Any:
    """A weight as NumPy arrays. JAX keeps a host copy while the fetched array lives, so a copy is fetched."""
    return jax.tree.map(lambda array: np.asarray(array.copy()), weight)


def gathered(weight: Any) -> Any:
    """A weight in one piece, for code that knows no mesh."""
    return weight if mesh_of(weight) is None else jax.device_put(on_host(weight))
