"""The one builder: checks a checkpoint's named tensors against its spec, and says which tensor each weight is."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from combs_jax.convert import names
from combs_jax.errors import CombsError
from combs_jax.params import ModelInfo, weight_table
from combs_jax.spec import PROJECTIONS, ArchSpec


class StoredTensor(NamedTuple):
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    read: Callable[[], Any]  # its values; or, with `kind`, its blocks as uint8 [rows, bytes]
    kind: str | None = None  # a key of quant.FORMATS

    def rows(self, first: int, count: int) -> "StoredTensor":
        return StoredTensor((count, *self.shape[1:]), lambda: self.read()[first : first + count], self.kind)


class Checkpoint(NamedTuple):
    """What every reader delivers: tensors under their Hugging Face names."""

    spec: ArchSpec
    info: ModelInfo
    tensors: Mapping[str, StoredTensor]


class Plan(NamedTuple):
    """A checked checkpoint: the final spec, and a tensor for each path of its `weight_table`."""

    spec: ArchSpec
    info: ModelInfo
    weights: dict[str, StoredTensor]

    @property
    def kinds(self) -> dict[str, str]:
        """The type of each tensor that is stored packed."""
        return {path: tensor.kind for path, tensor in self.weights.items() if tensor.kind}


def _same(a: StoredTensor, b: StoredTensor) -> bool:
    if (a.shape, a.kind) != (b.shape, b.kind):
        return False
    left, right = a.read(), b.read()
    return all(np.array_equal(left[row : row + 1024], right[row : row + 1024]) for row in range(0, a.shape[0], 1024))


def _head_kind(embed: StoredTensor, head: StoredTensor | None, tied: bool) -> str:
    if head is None:
        return "tied" if tied else "absent"
    if not tied:
        return "separate"
    if head is embed or _same(embed, head):
        return "tied"
    warnings.warn("the head is said to be tied, but a different one is stored; using the stored head", stacklevel=4)
    return "separate"


def plan(checkpoint: Checkpoint, prefix: str | None = None, tie_embeddings: bool | None = None) -> Plan:
    """Every tensor is used, known to be ignorable, or an error. Biases and the head follow what is stored."""
    spec, info, stored = checkpoint
    tensors, chosen = dict(stored), prefix is not None
    embedding = names.tensor_name("embed", info.family, "")
    tied = spec.head == "tied" if tie_embeddings is None else tie_embeddings
    if prefix is None:
        has_embedding = any(name.endswith(embedding) for name in tensors)  # a tied model may store just the head
        prefix = names.find_prefix(
            tensors, embedding if has_embedding else names.tensor_name("layers.0.o", info.family, "")
        )
    elif prefix and not prefix.endswith("."):
        prefix += "."
    head = names.find_head(tensors, prefix)
    if tied and f"{head}.weight" in tensors:
        tensors.setdefault(prefix + embedding, tensors[f"{head}.weight"])  # the one stored matrix serves both roles
    if prefix + embedding not in tensors:
        raise CombsError(
            f"the checkpoint lacks the tensor {prefix + embedding}, of shape {weight_table(spec)['embed'].shape}"
        )

    def stores(path: str) -> bool:
        return names.tensor_name(path, info.family, prefix, head) in tensors

    biases = [name for name in PROJECTIONS if stores(f"layers.0.{name}_bias")] + ["head"] * stores("head_bias")
    kind = _head_kind(tensors[prefix + embedding], tensors.get(f"{head}.weight"), tied)
    spec = dataclasses.replace(spec, head=kind, biases=(*spec.biases, *biases))  # type: ignore[arg-type]
    if kind == "tied":
        tensors.pop(f"{head}.weight", None)

    table, weights = weight_table(spec), {}
    for name, paths in names.layout(spec, info.family, prefix, head).items():
        shape = (sum(table[path].shape[0] for path in paths), *table[paths[0]].shape[1:])
        if name not in tensors:
            raise CombsError(f"the checkpoint lacks the tensor {name}, of shape {shape}")
        tensor, first = tensors.pop(name), 0
        if tensor.shape != shape:
            raise CombsError(f"the tensor {name} has the shape {tensor.shape}, but the config calls for {shape}")
        for path in paths:
            weights[path] = tensor if len(paths) == 1 else tensor.rows(first, table[path].shape[0])
            first += table[path].shape[0]
    unused = sorted(
        name for name in tensors if not names.is_ignorable(name) and (not chosen or name.startswith(prefix))
    )
    if unused:
        more = f" and {len(unused) - 3} more" * (len(unused) > 3)
        raise CombsError(
            f"the checkpoint holds tensors that its config does not account for: {', '.join(unused[:3])}{more}. "
            "If they lie outside the decoder, name the decoder with prefix="
        )
    return Plan(spec, info, weights)
