"""Streaming a checked checkpoint's tensors to the device, a few at a time."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from combs_jax.convert.builder import Plan, StoredTensor
from combs_jax.errors import CombsError
from combs_jax.params import Params
from combs_jax.progress import progress
from combs_jax.weights import Weight

READERS = 4  # tensors in flight


def resolve_device(device: Any) -> Any:
    """A device, from itself or from a platform's name. None stays None: JAX's default, without a commitment."""
    if not isinstance(device, str):
        return device
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError as error:
        raise CombsError(f"JAX has no {device} device here; it sees {jax.devices()}") from error


def _place(tensor: StoredTensor, dtype: np.dtype, device: Any, on_host: bool) -> Weight:
    values = tensor.read()
    if on_host and isinstance(values, np.ndarray):  # JAX would share memory with a file or an array that may change
        values = np.array(values, dtype)
    return jnp.astype(jax.device_put(values, device), dtype).block_until_ready()


def place(plan: Plan, dtype: np.dtype, device: Any = None) -> Params:
    device = resolve_device(device)
    default = jax.default_device.value  # a context manager sets it for this thread alone
    on_host = (resolve_device(device or default) or jax.local_devices()[0]).platform == "cpu"

    def place_one(tensor: StoredTensor) -> Weight:
        with jax.default_device(default):
            return _place(tensor, dtype, device, on_host)

    sizes, weights = {path: math.prod(tensor.shape) for path, tensor in plan.weights.items()}, {}
    with ThreadPoolExecutor(READERS) as pool, progress("Loading", sum(sizes.values()), " weights") as bar:
        for path, weight in zip(sizes, pool.map(place_one, plan.weights.values()), strict=True):
            weights[path] = weight
            bar.update(sizes[path])
    return Params.from_named(plan.spec, plan.info, weights)
