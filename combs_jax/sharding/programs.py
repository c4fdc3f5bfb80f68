"""Compiled programs that follow their arguments onto a mesh.

Inside a program every axis of the mesh is Auto, whatever it is outside, so the model's code names no sharding. A few
hints keep the compiler from moving weights and caches, where it should move activations.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, PartitionSpec
from jaxtyping import Array, Float, Int

from combs_jax.errors import CombsError
from combs_jax.params import Params
from combs_jax.sharding.hosts import check_agreement
from combs_jax.sharding.meshes import mesh_of, partition, parts, placed
from combs_jax.tracing import is_tracing
from combs_jax.weights import LowRank

# XLA tries Triton on every product, which takes seconds, and in true float32 minutes.
CUBLAS_ONLY = {"xla_gpu_enable_triton_gemm": False}
# It also joins the weights of products that share an input, which for many rows copies them at every call.
UNJOINED = {"xla_gpu_dot_merger_threshold_mb": 0}


def current_mesh() -> AbstractMesh | None:
    """The mesh of the program that is being traced, if it has several devices."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.size > 1 else None


def _has_axes(node: Any) -> bool:
    return hasattr(node, "logical_axes")


def _settled(tree: Any, mesh: AbstractMesh) -> Any:
    """Nodes that have `logical_axes` are split by them. Every device, and so every host, holds all of the rest."""

    def one(node: Any) -> Any:
        shape = jax.tree.leaves(node)[0].shape
        return placed(node, mesh, partition(mesh, getattr(node, "logical_axes", ()), shape))

    return jax.tree.map(one, tree, is_leaf=_has_axes)


def _multiplies_in_float32(argument: Any) -> bool:
    if isinstance(argument, Params):
        return argument.dtype == jnp.float32 or any(LowRank in map(type, layer.values()) for layer in argument.layers)
    return isinstance(argument, tuple | list) and any(map(_multiplies_in_float32, argument))


class Program:
    """`jax.jit(function, **options)` for arguments on one device, or on a mesh of any kind.

    `few_rows` marks a decoding step. Only there do Triton's products repay their compilation, and only in bfloat16.
    """

    def __init__(self, function: Callable[..., Any], few_rows: bool = False, **options: Any) -> None:
        @functools.wraps(function)
        def traced(*args: Any, **named: Any) -> Any:
            meshes = {mesh_of(leaf) for leaf in jax.tree.leaves((args, named))} - {None}
            if not meshes:
                return function(*args, **named)
            if len({mesh.shape_tuple for mesh in meshes}) > 1:
                raise CombsError("the params and caches of one call must lie on one mesh; use shard and init_cache")
            outer = mesh_of((args, named))
            inner = outer.update_axis_types(dict.fromkeys(outer.axis_names, AxisType.Auto))

            def released(leaf: Any) -> Any:  # with no Explicit axis left, this changes the type and moves nothing
                return jax.sharding.reshard(leaf, PartitionSpec()) if isinstance(leaf, jax.core.Tracer) else leaf

            with jax.sharding.use_abstract_mesh(inner):
                if any(mesh.explicit_axes for mesh in meshes):
                    args, named = jax.tree.map(released, (args, named))
                results = _settled(function(*args, **named), inner)
            return _settled(results, outer) if outer.explicit_axes else results

        self._few_rows = few_rows
        self._jitted = jax.jit(traced, **options)
        self._with_cublas = jax.jit(traced, compiler_options=CUBLAS_ONLY | ({} if few_rows else UNJOINED), **options)
        self.lower, self.eval_shape = self._jitted.lower, self._jitted.eval_shape

    def __call__(self, *args: Any, **named: Any) -> Any:
        if not is_tracing():  # only the outermost jit sees values, or takes options for the compiler
            if jax.distributed.is_initialized():
                check_agreement(mesh_of((args, named)), (args, named))
            if jax.default_backend() == "gpu" and (not self._few_rows or _multiplies_in_float32(args)):
                return self._with_cublas(*args, **named)
        return self._jitted(*args, **named)


def program(**options: Any) -> Callable[[Callable[..., Any]], Program]:
    """`Program` as a decorator."""
    return functools.partial(Program, **options)


def in_place(node: Any) -> Any:
    """A node with `logical_axes`, held to the devices on which it came."""
    mesh = current_mesh()
    return node if mesh is None else _settled(node, mesh)


def by_rows(x: Array, last: str | None = None) -> Array:
    """Activations split by their first axis, and by their last one if that is named. No other axis is split."""
    if (mesh := current_mesh()) is None:
        return x
    axes = ["rows", *[None] * (x.ndim - 2), last][-x.ndim :]
    return placed(x, mesh, partition(mesh, axes, x.shape))


def from_vocabulary(
    rows_of: Callable[[Any, Array], Array], table: Any, tokens: Int[Array, "*shape"]
) -> Float[Array, "*shape hidden"]:
    """`rows_of(table, tokens)`. Where the table is split, each device looks up the ids that it holds."""
    if (count := parts(current_mesh(), "vocab", table.shape[0])) == 1:
        return rows_of(table, tokens)
    size = table.shape[0] // count

    def held(piece: Any, first: Array) -> Array:
        own = (tokens >= first) & (tokens < first + size)
        return jnp.where(own[..., None], rows_of(piece, jnp.where(own, tokens - first, 0)), 0)

    pieces = jax.tree.map(lambda array: array.reshape(count, size, -1), table)
    return jax.vmap(held)(pieces, jnp.arange(count) * size).sum(0)
