"""A thin `flax.nnx.Module` around the pure functions."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from combs_jax.cache.state import Cache
from combs_jax.model import forward
from combs_jax.params import Params, resolve_spec
from combs_jax.quant import Packed
from combs_jax.research.gradients import loss
from combs_jax.weights import LowRank, is_weight

try:
    from flax import nnx
except ImportError as error:  # NNX reaches into JAX's internals, so it can lag behind a JAX release
    raise ImportError(
        f"the installed flax.nnx does not work with JAX {jax.__version__}. Upgrade flax, or install an earlier JAX; "
        "the rest of combs_jax does not use NNX"
    ) from error


class Frozen(nnx.Variable):
    """An array that is not trained: one of a packed weight, of a patch, or of the model under a LoRA adapter."""


class Model(nnx.Module):
    """Params as NNX variables. `nnx.Param` selects what is trained: the LoRA factors if any, else the dense weights."""

    def __init__(self, params: Params) -> None:
        resolve_spec(params)
        adapted = any(isinstance(w, LowRank) for w in params.named(beside_patches=True).values())

        def frozen(node: Any) -> Any:
            return jax.tree.map(lambda _: Frozen, node)

        def kind(path: tuple[Any, ...], node: Any) -> Any:
            if isinstance(node, LowRank):
                return LowRank(frozen(node.base), nnx.LoRAParam, nnx.LoRAParam, node.scale)  # type: ignore[arg-type]
            return frozen(node) if adapted or isinstance(node, Packed) or path[0].name == "patches" else nnx.Param

        kinds = jax.tree.leaves(jax.tree.map_with_path(kind, params, is_leaf=is_weight))
        leaves, self.structure = jax.tree.flatten_with_path(params)
        self.paths = tuple(jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves)
        variables = [make(jnp.asarray(leaf)) for make, (_, leaf) in zip(kinds, leaves, strict=True)]
        self.weights = nnx.Dict(zip(self.paths, variables, strict=True))

    @property
    def params(self) -> Params:
        """The variables' current values, for every function that takes params."""
        return jax.tree.unflatten(self.structure, [self.weights[path].get_value() for path in self.paths])

    def __call__(
        self, tokens: Any, cache: Cache | None = None, **options: Any
    ) -> tuple[Float[Array, "batch seq vocab"], Cache | None]:
        """`forward`."""
        return forward(self.params, tokens, cache, **options)

    def loss(self, tokens: Any, **options: Any) -> Float[Array, ""]:
        """`loss`."""
        return loss(self.params, tokens, **options)
