"""Streaming a checked checkpoint's tensors to their devices, a few at a time, whatever its format."""

import dataclasses
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from combs_jax import memory
from combs_jax.convert.builder import Plan, StoredTensor
from combs_jax.errors import CombsError
from combs_jax.params import Params
from combs_jax.progress import progress
from combs_jax.quant import FORMATS, Packed
from combs_jax.quant.blocks import BLOCKS, from_blocks
from combs_jax.sharding.hosts import from_each_process
from combs_jax.sharding.meshes import check_mesh
from combs_jax.sharding.weights import device_bytes, splits
from combs_jax.spec import ArchSpec
from combs_jax.weights import Weight, nbytes

READERS = 4  # tensors in flight
DENSE_SHARE = 0.6  # of the free memory, which a model may take on CPU and still be unpacked by default

Form = jax.ShapeDtypeStruct | Packed  # what a tensor becomes on the device, without its values


@dataclasses.dataclass(frozen=True)
class Destination:
    """Where weights go. With neither, to JAX's default device, without a commitment."""

    device: Any
    mesh: Mesh | None

    @classmethod
    def of(cls, device: Any, mesh: Mesh | None) -> "Destination":
        """From a user's arguments."""
        if mesh is not None:
            check_mesh(mesh)
            if device is not None:
                raise CombsError("pass device= or mesh=, not both")
        return cls(None if device is None else _resolved(device), mesh)

    @property
    def devices(self) -> list[Any]:
        """Those of this process."""
        if self.mesh is not None:
            return self.mesh.local_devices
        return [self.device or _resolved(jax.default_device.value or jax.local_devices()[0])]

    def share(self, spec: ArchSpec, forms: Mapping[str, Form]) -> Fraction:
        """How much of the weights' bytes the memory of one device must hold."""
        if self.mesh is None:
            return Fraction(1)
        return Fraction(device_bytes(spec, forms, self.mesh) * memory.sharers(self.devices), nbytes(forms))


def _resolved(device: Any) -> Any:
    """A device, from itself or from a platform's name."""
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str):
        raise CombsError(f"device must be one of jax.devices(), or a name such as 'cpu', not {device!r}")
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError as error:
        raise CombsError(f"JAX has no {device} device here; it sees {jax.devices()}") from error


def stays_packed(plan: Plan, dtype: np.dtype, destination: Destination) -> bool:
    """The default for GGUF files: packed, except on a CPU with room for the weights dense, where that is faster."""
    device, forms = destination.devices[0], choose_forms(plan, dtype, False)
    needed = nbytes(forms) * destination.share(plan.spec, forms)
    packed = device.platform != "cpu" or needed > DENSE_SHARE * memory.free_bytes(device)
    return any(from_each_process(destination.mesh, packed))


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


def _piece(tensor: StoredTensor, values: np.ndarray, form: Form, index: Any, device: Any) -> Weight:
    """The rows and columns that one device holds."""
    block, size = (FORMATS[tensor.kind].block, BLOCKS[tensor.kind].size) if tensor.kind else (1, 1)
    first, last, _ = index[-1].indices(tensor.shape[-1])
    blocks = values[*index[:-1], first // block * size : -(-last // block) * size]
    piece: Any = _place(tensor._replace(read=lambda: blocks), form, device, device.platform == "cpu")
    # Only weights that were unpacked are ever cut within a block.
    return piece[:, first % block : first % block + last - first] if first % block or last % block else piece


def _place_on_mesh(tensor: StoredTensor, form: Form, sharding: NamedSharding) -> Weight:
    values, indices = np.asarray(tensor.read()), sharding.addressable_devices_indices_map(tensor.shape)
    pieces = [_piece(tensor, values, form, index, device) for device, index in indices.items()]
    return jax.tree.map(
        lambda whole, *parts: jax.make_array_from_single_device_arrays(whole.shape, sharding, parts), form, *pieces
    )


def place_tensors(plan: Plan, forms: Mapping[str, Form], destination: Destination) -> dict[str, Any]:
    """The plan's tensors at their destination, in their forms. No device ever holds more than its own part."""
    on_host, mesh = destination.devices[0].platform == "cpu", destination.mesh
    shardings = {name: NamedSharding(mesh, one) for name, one in splits(plan.spec, forms, mesh).items()} if mesh else {}
    default = jax.default_device.value  # a context manager sets it for this thread alone

    def place_one(name: str) -> Weight:
        if shardings:
            return _place_on_mesh(plan.weights[name], forms[name], shardings[name])
        with jax.default_device(default):
            return _place(plan.weights[name], forms[name], destination.device, on_host)

    sizes, weights = {name: math.prod(tensor.shape) for name, tensor in plan.weights.items()}, {}
    # One tensor of each type and shape goes first, so that their programs compile side by side.
    firsts = {(tensor.kind, tensor.shape): name for name, tensor in plan.weights.items()}
    order = list(dict.fromkeys([*firsts.values(), *plan.weights]))
    with ThreadPoolExecutor(READERS) as pool, progress("Loading", sum(sizes.values()), " weights") as bar:
        for name, weight in zip(order, pool.map(place_one, order), strict=True):
            weights[name] = weight
            bar.update(sizes[name])
    return weights


def place(plan: Plan, dtype: np.dtype, destination: Destination) -> Params:
    """Dense params of one dtype."""
    return Params.from_named(plan.spec, plan.info, place_tensors(plan, choose_forms(plan, dtype, False), destination))
