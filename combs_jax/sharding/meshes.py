"""Which axis of a mesh splits which axis of an array."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from combs_jax.errors import CombsError

AnyMesh: TypeAlias = Mesh | AbstractMesh

# By the logical names of `params.weight_table`. "rows" are those of a batch.
ALONG = {"rows": "data", "vocab": "model", "mlp": "model", "heads": "model", "kv_heads": "model"}


def check_mesh(mesh: Any) -> None:
    example = "jax.make_mesh((2, 4), ('data', 'model'))"
    if not isinstance(mesh, Mesh):
        raise CombsError(f"mesh must be a jax.sharding.Mesh, such as {example}, not a {type(mesh).__name__}")
    if not set(mesh.axis_names) <= set(ALONG.values()) or AxisType.Manual in mesh.axis_types:
        raise CombsError(f"a mesh's axes must be 'data', 'model' or both, as in {example}, not {mesh.axis_names}")
    if {device.process_index for device in mesh.devices.flat} not in (
        {jax.process_index()},
        set(range(jax.process_count())),
    ):
        raise CombsError("a mesh must hold devices of every process, or of this process alone")


def mesh_of(tree: Any) -> Any:
    """The mesh of several devices on which a pytree's arrays lie, or None. It is abstract under a trace."""
    for leaf in jax.tree.leaves(tree):
        sharding = getattr(jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1:
            return sharding.mesh
    return None


def parts(mesh: AnyMesh | None, axis: str | None, units: int = 0) -> int:
    """The pieces into which a mesh splits a logical axis of `units` indivisible things: 1 unless they are equal."""
    count = 1 if mesh is None else mesh.shape.get(ALONG.get(axis or ""), 1)
    return 1 if units % count else count


def partition(mesh: AnyMesh, axes: Sequence[str | None], units: Sequence[int]) -> PartitionSpec:
    """Splits each of the leading axes that divides."""
    names = [
        ALONG[axis] if axis and parts(mesh, axis, count) > 1 else None for axis, count in zip(axes, units, strict=False)
    ]
    while names and names[-1] is None:  # as JAX spells a result's sharding, so that feeding it back compiles nothing
        names.pop()
    return PartitionSpec(*names)


def placed(tree: Any, mesh: AnyMesh, spec: PartitionSpec) -> Any:
    """Each array of a pytree, split as `spec` says, inside or outside a trace."""

    def one(array: Any) -> Any:
        if not isinstance(array, jax.core.Tracer) and isinstance(mesh, Mesh):
            return jax.device_put(array, NamedSharding(mesh, spec))
        abstract = mesh.abstract_mesh
        with jax.sharding.use_abstract_mesh(abstract):
            if explicit := abstract.explicit_axes:
                return jax.sharding.reshard(
                    array, PartitionSpec(*(name if name in explicit else None for name in spec))
                )
            return jax.lax.with_sharding_constraint(array, spec)

    return jax.tree.map(one, tree)
