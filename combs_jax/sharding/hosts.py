"""Keeping several processes in step. Each runs the same host code, so each must decide alike."""

import hashlib
from typing import Any

import jax
import numpy as np

from combs_jax.errors import CombsError


def _spans_processes(mesh: Any) -> bool:
    return isinstance(mesh, jax.sharding.Mesh) and mesh.is_multi_process


def from_each_process(mesh: Any, value: int) -> list[int]:
    """Every process's unsigned 64-bit `value`, in their order. Only this one's, unless `mesh` spans several."""
    if not _spans_processes(mesh):
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    with jax.set_mesh(None):
        words = process_allgather(np.array([value], np.uint64).view(np.uint32))
    return np.ascontiguousarray(words).view(np.uint64).ravel().tolist()


def check_agreement(mesh: Any, inputs: Any) -> None:
    """JAX takes a host array to be the same in every process, and would silently mix those that differ."""
    if not _spans_processes(mesh):
        return
    digest = hashlib.blake2b(digest_size=8)
    for leaf in jax.tree.leaves(inputs):
        if isinstance(leaf, np.ndarray | np.generic) or (isinstance(leaf, jax.Array) and leaf.is_fully_addressable):
            digest.update(repr(leaf.shape).encode() + np.asarray(leaf).tobytes())
    if len(set(from_each_process(mesh, int.from_bytes(digest.digest())))) > 1:
        raise CombsError(
            "the processes of this mesh were given different inputs. Make the same call with the whole input in every "
            "process; the mesh divides the work"
        )
