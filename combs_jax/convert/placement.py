"""Streaming a checked checkpoint's tensors to the device, a few at a time."""

import contextlib
import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from combs_jax.convert.builder import Plan, StoredTensor
from combs_jax.errors import CombsError
from combs_jax.params import Params, count_params
from combs_jax.progress import progress
from combs_jax.quant.blocks import from_blocks
from combs_jax.weights import Weight

READERS = 4  # tensors in flight
DENSE_SHARE = 0.6  # of the free memory, which a model may take on CPU and still be unpacked by default


def resolve_device(device: Any) -> Any:
    """A device, from itself or from a platform's name. None stays None: JAX's default, without a commitment."""
    if not isinstance(device, str):
        return device
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError as error:
        raise CombsError(f"JAX has no {device} device here; it sees {jax.devices()}") from error


def free_memory() -> float:
    """Bytes of host memory that this process can still take, as far as the system tells."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError):
        limits += [int(kb) * 1024 for kb in re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())]
    for container_limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", container_limit).read_text()))
    return min(limits)


def _place(tensor: StoredTensor, dtype: np.dtype, device: Any, on_host: bool, packed: bool) -> Weight:
    values = tensor.read()
    if tensor.kind:  # the blocks travel as they are, and the device rearranges them
        weight = from_blocks(jax.device_put(values, device), tensor.kind, None if packed else dtype)
        return jax.block_until_ready(weight)
    if on_host and isinstance(values, np.ndarray):  # JAX would share memory with a file or an array that may change
        values = np.array(values, dtype)
    return jnp.astype(jax.device_put(values, device), dtype).block_until_ready()


def place(plan: Plan, dtype: np.dtype, device: Any = None, packed: bool | None = None) -> Params:
    """`packed=None` keeps quantized tensors packed, except on a CPU with room for them dense, where that is faster."""
    device = resolve_device(device)
    default = jax.default_device.value  # a context manager sets it for this thread alone
    on_host = (resolve_device(device or default) or jax.local_devices()[0]).platform == "cpu"
    if packed is None:
        packed = not on_host or count_params(plan.spec) * dtype.itemsize > DENSE_SHARE * free_memory()

    def place_one(tensor: StoredTensor) -> Weight:
        with jax.default_device(default):
            return _place(tensor, dtype, device, on_host, packed)

    sizes, weights = {path: math.prod(tensor.shape) for path, tensor in plan.weights.items()}, {}
    # One tensor of each type and shape goes first, so that their programs compile side by side.
    firsts = {(tensor.kind, tensor.shape): path for path, tensor in plan.weights.items()}
    order = list(dict.fromkeys([*firsts.values(), *plan.weights]))
    with ThreadPoolExecutor(READERS) as pool, progress("Loading", sum(sizes.values()), " weights") as bar:
        for path, weight in zip(order, pool.map(place_one, [plan.weights[path] for path in order]), strict=True):
            weights[path] = weight
            bar.update(sizes[path])
    return Params.from_named(plan.spec, plan.info, weights)
