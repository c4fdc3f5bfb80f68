"""Writing params as a Hugging Face checkpoint, a shard at a time."""

import math
import os
import shutil
from pathlib import Path

import safetensors.numpy

from combs_jax.convert import names
from combs_jax.convert.config_export import export_config, token_ids
from combs_jax.convert.hf import INDEX, WEIGHTS, host_tensor
from combs_jax.convert.hf_tokenizer import write_tokenizer
from combs_jax.convert.sources import write_json
from combs_jax.errors import CombsError
from combs_jax.params import Params
from combs_jax.progress import progress
from combs_jax.text import Tokenizer

SHARD_BYTES = 2 * 10**9


def plan_shards(sizes: dict[str, int]) -> dict[str, list[str]]:
    """The tensors of each file, in order. A tensor above the limit gets a file to itself."""
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def write_index(folder: Path, shards: dict[str, list[str]], total_bytes: int) -> None:
    if len(shards) > 1:
        files = {name: file for file, shard in shards.items() for name in shard}
        write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": files})


def write_hf(params: Params, folder: str | os.PathLike[str], tokenizer: Tokenizer | None = None) -> None:
    """Fills an existing, empty folder. Dense weights keep their dtype; packed ones are unpacked to the params'."""
    folder, (family, config) = Path(folder), export_config(params.spec, params.info)
    bare = params.spec.head == "absent"  # as a causal LM, transformers would give it a random head
    if bare and "architectures" in config:
        stem = "Gemma3Text" if family == "gemma3_text" else config["architectures"][0].removesuffix("ForCausalLM")
        config["architectures"] = [f"{stem}Model"]
    write_json(folder / "config.json", config | dict.fromkeys(("dtype", "torch_dtype"), params.dtype.name))
    write_json(folder / "generation_config.json", token_ids(params.info))
    if tokenizer is not None:
        write_tokenizer(tokenizer, folder)

    weights, layout = params.named(), names.layout(params.spec, family, "" if bare else "model.")
    parts = {name: [weights[path] for path in paths] for name, paths in layout.items()}
    sizes = {
        name: sum(math.prod(part.shape) * getattr(part, "dtype", params.dtype).itemsize for part in stack)
        for name, stack in parts.items()
    }
    shards = plan_shards(sizes)
    with progress("Writing", sum(sizes.values()), "B") as bar:
        for file, shard in shards.items():
            try:
                safetensors.numpy.save_file(
                    {name: host_tensor(parts[name], params.dtype) for name in shard}, folder / file, {"format": "pt"}
                )
            except safetensors.SafetensorError as error:
                raise CombsError(f"cannot write {folder / file}: {error}") from error
            shutil.copymode(folder / "config.json", folder / file)  # the library makes it private
            bar.update(sum(sizes[name] for name in shard))
    write_index(folder, shards, sum(sizes.values()))
