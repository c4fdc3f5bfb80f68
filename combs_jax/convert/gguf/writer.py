"""Writing params as a GGUF file, one tensor at a time."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, LlamaFileType

from combs_jax.convert.gguf.architectures import ARCHITECTURES, Architecture, layout, reorder_rows
from combs_jax.convert.gguf.keys_export import describe
from combs_jax.convert.gguf.reader import FLOATS
from combs_jax.convert.gguf.vocabulary_export import tokenizer_keys
from combs_jax.convert.native import as_stored
from combs_jax.errors import CombsError
from combs_jax.params import Params
from combs_jax.progress import progress
from combs_jax.quant import Packed
from combs_jax.spec import ArchSpec
from combs_jax.text import Tokenizer
from combs_jax.weights import LowRank


def _type_of(name: str, weights: list[Any]) -> GGMLQuantizationType:
    if any(isinstance(weight, LowRank) for weight in weights):
        raise CombsError("GGUF cannot hold a LoRA adapter apart; call merge_lora first, or write it with save_lora")
    if len(weights[0].shape) == 1:  # llama.cpp takes vectors in float32 only, which holds the narrower floats exactly
        return GGMLQuantizationType.F32
    floats = {np.dtype(dtype): key for key, dtype in FLOATS.items()}
    kinds = {w.kind.upper() if isinstance(w, Packed) else floats.get(w.dtype, str(w.dtype)) for w in weights}
    if len(kinds) > 1:
        raise CombsError(f"GGUF fuses {name} from weights of one type, but these are {' and '.join(sorted(kinds))}")
    if (kind := kinds.pop()) not in GGMLQuantizationType.__members__:
        raise CombsError(f"GGUF cannot hold {name} as {kind}; cast the params to float32 or bfloat16")
    return GGMLQuantizationType[kind]


def _file_type(types: list[GGMLQuantizationType]) -> int:
    """The label that tools show, after the commonest type of matrix."""
    name = Counter(types).most_common(1)[0][0].name
    labels = (f"MOSTLY_{name}", f"MOSTLY_{name}_M", "ALL_F32")
    return int(next(LlamaFileType[label] for label in labels if label in LlamaFileType.__members__))


def _stored(weight: Any, path: str, spec: ArchSpec, architecture: Architecture) -> np.ndarray:
    values = as_stored(weight)
    if values.ndim == 1:
        values = values.astype(np.float32) + (spec.norm_offset if path.endswith("norm") else 0)
    return np.ascontiguousarray(reorder_rows(values, path, spec, architecture, to_file=True)).view(np.uint8)


def _write_header(path: Path, keys: dict[str, Any], tensors: dict[str, tuple[tuple[int, ...], Any]]) -> None:
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        if key != "general.architecture":
            value = value.item() if isinstance(value, np.generic) else value
            writer.add_key_value(
                key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            )
    for name, (shape, kind) in tensors.items():
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def write(params: Params, path: Path, tokenizer: Tokenizer | None) -> None:
    spec, weights = params.spec, params.named()
    name, keys, rope_tensors = describe(
        spec, params.info, tokenizer_keys(tokenizer, spec.vocab_size) if tokenizer else {}
    )
    architecture = ARCHITECTURES[name]
    stacks = layout(spec, architecture)
    tensors = {name: (values.shape, GGMLQuantizationType.F32) for name, values in rope_tensors.items()}
    for name, paths in stacks.items():
        parts = [weights[path] for path in paths]
        tensors[name] = (sum(part.shape[0] for part in parts), *parts[0].shape[1:]), _type_of(name, parts)
    keys["general.file_type"] = _file_type([kind for shape, kind in tensors.values() if len(shape) == 2])
    keys["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    _write_header(path, keys, tensors)

    # Python's own writes, because NumPy's tofile does not say that the disk is full.
    total = sum(math.prod(shape) for shape, _ in tensors.values())
    with path.open("ab") as file, progress("Saving", total, " weights") as bar:

        def align() -> None:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))

        for name, (shape, _) in tensors.items():
            align()
            if name in rope_tensors:
                file.write(rope_tensors[name].data)
            for part in stacks.get(name, ()):
                file.write(_stored(weights[part], part, spec, architecture).data)
            bar.update(math.prod(shape))
        align()
