"""Hugging Face checkpoints: safetensors in a folder, and tensors in memory."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike

from combs_jax.convert import names
from combs_jax.convert.builder import Checkpoint, StoredTensor, plan
from combs_jax.convert.config import resolve_config
from combs_jax.convert.families import Config
from combs_jax.convert.placement import Destination, place
from combs_jax.convert.sources import Folder, read_json, refuse_lfs_pointer
from combs_jax.errors import CombsError
from combs_jax.params import ModelInfo, Params, resolve_spec, weight_dtype
from combs_jax.quant import Packed
from combs_jax.sharding.weights import gathered, on_host
from combs_jax.spec import ArchSpec
from combs_jax.weights import LowRank, Weight

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_DTYPES = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """A file's tensors. Reading one maps just its bytes, and the mapping ends with the array."""
    try:
        refuse_lfs_pointer(path)
        with safetensors.safe_open(path, "numpy"):  # checks the header against the file
            pass
    except (safetensors.SafetensorError, OSError) as error:
        raise CombsError(f"{path} is cut short, or is not a safetensors file ({error}); fetch it again") from error
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    tensors = {}
    for name, entry in header.items():
        if name == "__metadata__" or names.is_ignorable(name):
            continue
        shape, offset = tuple(entry["shape"]), 8 + size + entry["data_offsets"][0]
        tensors[name] = StoredTensor(shape, functools.partial(_mapped, path, name, entry["dtype"], offset, shape))
    return tensors


def _mapped(path: Path, name: str, dtype: str, offset: int, shape: tuple[int, ...]) -> np.ndarray:
    if dtype not in _DTYPES:
        raise CombsError(f"the tensor {name} in {path} is {dtype}; only BF16, F16 and F32 are implemented")
    return np.asarray(np.memmap(path, _DTYPES[dtype], "r", offset, shape))


def _shards(folder: Folder) -> list[Path]:
    if single := folder.find(WEIGHTS):
        return [single]
    if (index := folder.json(INDEX)) is None:
        files = folder.files()
        if any(file.endswith(".safetensors") and "-of-" in file for file in files):
            raise CombsError(f"{folder.name} has shards but no {INDEX} to list them")
        if others := [file for file in files if file.endswith(".safetensors")]:
            raise CombsError(f"{folder.name} has {others[0]}, but weights are read from {WEIGHTS} or through {INDEX}")
        if any(file.endswith((".bin", ".pt", ".pth", ".ckpt")) for file in files):
            raise CombsError(
                f"{folder.name} has only pickle weights, which can run code and are never opened. "
                "Convert them to safetensors, for example with transformers' save_pretrained"
            )
        raise folder.lacks("weights", f": neither {WEIGHTS} nor {INDEX}")
    listed = index.get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(file, str) for file in listed.values()):
        raise CombsError(f"{INDEX} in {folder.name} has no weight_map from tensor names to files")
    for file in (files := sorted({file for name, file in listed.items() if not names.is_ignorable(name)})):
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts or "\\" in file or ":" in file:
            raise CombsError(f"{INDEX} in {folder.name} points outside its folder, to {file!r}")
    return [folder.require(file) for file in files]


def read_config(folder: Folder) -> tuple[ArchSpec, ModelInfo]:
    if not folder.find("config.json") and folder.find("adapter_config.json"):
        raise CombsError(f"{folder.name} is a LoRA adapter; load its base model, then pass both to load_lora")
    return resolve_config(read_json(folder.require("config.json")), folder.json("generation_config.json"))


def read_checkpoint(folder: Folder) -> Checkpoint:
    spec, info = read_config(folder)  # first, so that an unknown architecture costs no download
    tensors: dict[str, StoredTensor] = {}
    for path in _shards(folder):
        shard = read_safetensors(path)
        if twice := shard.keys() & tensors.keys():
            raise CombsError(f"the tensor {min(twice)} is stored twice, in {path.name} and in an earlier shard")
        tensors |= shard
    return Checkpoint(spec, info, tensors)


def _in_memory(name: str, array: Any) -> StoredTensor:
    def read() -> Any:
        if not str(array.dtype).endswith(("float16", "float32", "float64")):
            raise CombsError(f"the tensor {name} is {array.dtype}; weights must be floats of at least 16 bits")
        return array.detach().cpu().float().numpy() if hasattr(array, "detach") else array  # from torch

    if not hasattr(array, "dtype"):
        raise CombsError(f"the tensor {name} must be an array, not a {type(array).__name__}")
    return StoredTensor(tuple(array.shape), read)


def from_tensors(
    config: Config,
    tensors: Mapping[str, Any],
    *,
    dtype: DTypeLike | None = None,
    device: Any = None,
    mesh: Any = None,
    prefix: str | None = None,
    tie_embeddings: bool | None = None,
) -> Params:
    """Params from a config dict and NumPy, JAX or torch arrays under their Hugging Face names.

    `dtype=None` keeps float32 tensors as they are, and means bfloat16 for others.
    """
    if not isinstance(tensors, Mapping):
        raise CombsError(
            f"tensors must be a dict of arrays by name, such as a state_dict(), not a {type(tensors).__name__}"
        )
    stored = {name: _in_memory(name, array) for name, array in tensors.items()}
    checked = plan(Checkpoint(*resolve_config(config), stored), prefix, tie_embeddings)
    if dtype is None and all(str(array.dtype).endswith("float32") for array in tensors.values() if array.ndim == 2):
        dtype = np.float32
    return place(checked, weight_dtype(dtype), Destination.of(device, mesh))


def host_tensor(parts: Sequence[Weight], unpacked: DTypeLike) -> np.ndarray:
    """The weights of one tensor, stacked by rows in a new array on the host. Packed ones become `unpacked`."""

    def dense(weight: Weight) -> np.ndarray:
        if isinstance(weight, LowRank):
            raise CombsError("these params hold a LoRA adapter; call merge_lora first, or write it with save_lora")
        return np.asarray(gathered(weight).unpack(unpacked)) if isinstance(weight, Packed) else on_host(weight)

    return np.concatenate([dense(weight) for weight in parts])


def to_tensors(params: Params) -> dict[str, np.ndarray]:
    """The weights under their Hugging Face names, on the host. Packed ones are unpacked, to float32."""
    tensors, weights = names.layout(resolve_spec(params), params.info.family), params.named()
    return {name: host_tensor([weights[path] for path in paths], np.float32) for name, paths in tensors.items()}
