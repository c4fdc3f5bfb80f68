"""Streaming a checked checkpoint's tensors to the device, a few at a time. Every format's weights pass through here."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from combs_jax import memory
from combs_jax.convert.builder import Plan, StoredTensor
from combs_jax.errors import CombsError
from combs_jax.params import Params, count_params
from combs_jax.progress import progress
from combs_jax.quant import Packed
from combs_jax.quant.blocks import from_blocks
from combs_jax.spec import ArchSpec
from combs_jax.weights import Weight

READERS = 4  # tensors in flight
DENSE_SHARE = 0.6  # of the free memory, which a model may take on CPU and still be unpacked by default

Form = jax.ShapeDtypeStruct | Packed  # what a tensor becomes on the device, without its values


def resolve_device(device: Any) -> Any:
    """A device, from itself or from a platform's name. None stays None: JAX's default, without a commitment."""
    if not isinstance(device, str):
        return device
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError as error:
        raise CombsError(f"JAX has no {device} device here; it sees {jax.devices()}") from error


def actual_device(device: Any) -> Any:
    """The device on which weights end up, also for None."""
    found = resolve_device(device or jax.default_device.value) or jax.local_devices()[0]
    if not isinstance(found, jax.Device):
        raise CombsError(f"device must be one of jax.devices(), or a name such as 'cpu', not {device!r}")
    return found


def stays_packed(spec: ArchSpec, dtype: np.dtype, device: Any) -> bool:
    """The default for GGUF files: packed, except on a CPU with room for the weights dense, where that is faster."""
    device = actual_device(device)
    return device.platform != "cpu" or count_params(spec) * dtype.itemsize > DENSE_SHARE * memory.free_bytes(device)


def choose_forms(
    plan: Plan, dtype: np.dtype, packed: bool, own_dtypes: Mapping[str, np.dtype] | None = None
) -> dict[str, Form]:
    """Each tensor's form. Dense ones are `dtype`, unless `own_dtypes` names them."""
    return {
        name: Packed.abstract(tensor.kind, tensor.shape)
        if packed and tensor.kind
        else jax.ShapeDtypeStruct(tensor.shape, (own_dtypes or {}).get(name, dtype))
        for name, tensor in plan.weights.items()
    }


def _place(tensor: StoredTensor, form: Form, device: Any, on_host: bool) -> Weight:
    values, dtype = tensor.read(), None if isinstance(form, Packed) else form.dtype
    if tensor.kind:  # the blocks travel as they are, and the device rearranges them
        return jax.block_until_ready(from_blocks(jax.device_put(values, device), tensor.kind, dtype))
    if on_host and isinstance(values, np.ndarray):  # JAX would share memory with a file or an array that may change
        values = np.array(values, dtype)
    return jnp.astype(jax.device_put(values, device), dtype).block_until_ready()


def place_tensors(plan: Plan, forms: Mapping[str, Form], device: Any) -> dict[str, Any]:
    """The plan's tensors on the device, in their forms."""
    device, on_host = resolve_device(device), actual_device(device).platform == "cpu"
    default = jax.default_device.value  # a context manager sets it for this thread alone

    def place_one(name: str) -> Weight:
        with jax.default_device(default):
            return _place(plan.weights[name], forms[name], device, on_host)

    sizes, weights = {name: math.prod(tensor.shape) for name, tensor in plan.weights.items()}, {}
    # One tensor of each type and shape goes first, so that their programs compile side by side.
    firsts = {(tensor.kind, tensor.shape): name for name, tensor in plan.weights.items()}
    order = list(dict.fromkeys([*firsts.values(), *plan.weights]))
    with ThreadPoolExecutor(READERS) as pool, progress("Loading", sum(sizes.values()), " weights") as bar:
        for name, weight in zip(order, pool.map(place_one, order), strict=True):
            weights[name] = weight
            bar.update(sizes[name])
    return weights


def place(plan: Plan, dtype: np.dtype, device: Any = None) -> Params:
    """Dense params of one dtype."""
    return Params.from_named(plan.spec, plan.info, place_tensors(plan, choose_forms(plan, dtype, False), device))
