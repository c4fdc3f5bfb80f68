"""Choosing between a kernel and its twin, with nothing for the user to set."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from combs_jax.sharding.programs import current_mesh

_PLAIN = jax.make_user_context(default_value=False)  # part of jit's cache key


def plain_jax(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """A context in which every model function uses plain JAX alone, as it does on chips without kernels."""
    return _PLAIN(enabled or _PLAIN.value)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@functools.cache
def _chip() -> str | None:
    device = jax.local_devices()[0]
    return getattr(device, "compute_capability", None) if "cuda" in device.client.platform_version.lower() else None


def _allowed() -> bool:
    """The compiler cannot split a kernel among devices."""
    return not _PLAIN.value and current_mesh() is None


def has_kernels() -> bool:
    """Whether to use the kernels: only on the chip, and from the JAX release, on which they were checked."""
    return _allowed() and _chip() == "9.0" and jax.__version_info__ >= (0, 11, 2)


def has_cudnn() -> bool:
    """Whether cuDNN has flash attention for this chip: Ampere, Ada and Hopper."""
    return _allowed() and _chip() in ("8.0", "8.6", "8.9", "9.0")


def when_differentiated(fast: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, except under grad and jvp."""

    def rule(primals: Any, tangents: Any) -> Any:
        # Constants must get no tangent. One of zeros costs a product, and JAX 0.11 cannot transpose it under remat.
        (leaves, tree), changes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        moving = {index: change for index, change in enumerate(changes) if not isinstance(change, SymbolicZero)}

        def of_moving(values: dict[int, Any]) -> Any:
            return plain(*jax.tree.unflatten(tree, [values.get(index, leaf) for index, leaf in enumerate(leaves)]))

        return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))

    function = jax.custom_jvp(fast)
    function.defjvp(rule, symbolic_zeros=True)
    return function


def with_twin(kernel: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel` on the GPU; `twin` under grad, jvp and vmap, and for arrays on another device."""

    def plain(*args: Any) -> Any:
        with plain_jax():
            return twin(*args)

    @jax.custom_batching.custom_vmap
    def function(*args: Any) -> Any:
        return lax.platform_dependent(*args, cuda=kernel, default=plain)

    @function.def_vmap
    def batched(_: int, in_batched: list[Any], *args: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(in_batched))
        results = jax.vmap(plain, in_axes=axes)(*args)
        return results, jax.tree.map(lambda _: True, results)

    return when_differentiated(lambda *args: function(*args), plain)
