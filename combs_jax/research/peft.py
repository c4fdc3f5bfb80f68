"""Reading and writing PEFT's adapter folders."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from combs_jax.convert import atomic, names
from combs_jax.convert.builder import StoredTensor
from combs_jax.convert.hf import read_safetensors
from combs_jax.convert.sources import open_folder, read_json, write_json
from combs_jax.errors import CombsError, whole_number
from combs_jax.params import Params, resolve_spec, weight_table
from combs_jax.research.lora import MAX_RANK, adaptable, adapters, attach, lora_scale
from combs_jax.weights import LowRank

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
WRAPPER = "base_model.model."  # before every tensor's name

# Keys that are read below, or that cannot change what stored factors compute. Any other must be unset, so that a
# variant of LoRA that PEFT adds later is refused and not misread.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "bias", "init_lora_weights"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights too
_FACTOR = re.compile(r"(?P<prefix>.*?)(?P<module>layers\.\d+\.[\w.]+)\.lora_[AB]\.weight")


def _modules(params: Params) -> dict[str, dict[str, int]]:
    """Each module that can take an adapter, with the paths and rows of its weights. A fused one has several."""
    table, valid = weight_table(params.spec), set(adaptable(params.spec))
    return {
        tensor.removesuffix(".weight"): {path: table[path].shape[0] for path in paths}
        for tensor, paths in names.layout(params.spec, params.info.family, "").items()
        if paths[0] in valid
    }


def _check_config(config: Mapping[str, Any], source: str) -> None:
    if config.get("peft_type") != "LORA":
        raise CombsError(f"{source} is an adapter of the type {config.get('peft_type')!r}; only LORA is implemented")
    unknown = [key for key, value in config.items() if value and key not in _UNDERSTOOD]
    unknown += ["bias"] * (config.get("bias", "none") != "none")
    unknown += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if unknown:
        raise CombsError(
            f"{source} sets {unknown[0]}={config[unknown[0]]!r}, which is not implemented: only plain LoRA and rsLoRA "
            "are. Merge it with PEFT's merge_and_unload and load that, or remove the key if it is only a note"
        )


def _setting(config: Mapping[str, Any], key: str, patterns_key: str) -> Callable[[str], Any]:
    """A module's rank or alpha: that of the first pattern that matches the end of its name, or else the general one."""
    try:
        patterns = [
            (re.compile(rf"(.*\.)?({text})"), value) for text, value in (config.get(patterns_key) or {}).items()
        ]
    except (re.error, AttributeError) as error:
        raise CombsError(f"{patterns_key} in {CONFIG} must map regular expressions to numbers: {error}") from error
    return lambda module: next((value for pattern, value in patterns if pattern.fullmatch(module)), config.get(key, 8))


def _read_factor(tensors: Mapping[str, StoredTensor], name: str, shape: tuple[int, int]) -> np.ndarray:
    if name not in tensors:
        raise CombsError(f"the adapter lacks the tensor {name}")
    if tensors[name].shape != shape:
        raise CombsError(
            f"the adapter's tensor {name} has the shape {tensors[name].shape}, but this model and the rank in {CONFIG} "
            f"call for {shape}. Was the adapter trained on another model?"
        )
    return tensors[name].read().astype(np.float32)


def load_lora(params: Params, source: str | os.PathLike[str], *, revision: str | None = None) -> Params:
    """Params with the LoRA adapter of a PEFT folder or hub id."""
    table, folder = weight_table(resolve_spec(params)), open_folder(atomic.current(source), revision)
    config = read_json(folder.require(CONFIG))
    _check_config(config, folder.name)
    if folder.find(WEIGHTS) is None and "adapter_model.bin" in folder.files():
        raise CombsError(
            f"{folder.name} has only pickle weights, which can run code and are never opened. "
            "Write the adapter again with PEFT's save_pretrained, which makes safetensors"
        )
    tensors, modules = read_safetensors(folder.require(WEIGHTS)), _modules(params)
    prefixes, adapted = set(), set()
    for name in tensors:
        found = _FACTOR.fullmatch(name)
        if not found or found["module"] not in modules:
            raise CombsError(
                f"the adapter's tensor {name} is no LoRA factor of an attention or MLP projection of this model. If "
                "the adapter is this model's, merge it with PEFT's merge_and_unload, and load that"
            )
        prefixes.add(found["prefix"])
        adapted.add(found["module"])
    if len(prefixes) != 1:
        raise CombsError(f"{folder.name} must hold LoRA factors for one text decoder, not {len(prefixes)}")

    rank_of, alpha_of = _setting(config, "r", "rank_pattern"), _setting(config, "lora_alpha", "alpha_pattern")
    prefix, factors = prefixes.pop(), {}
    for module in sorted(adapted):
        rows, name = modules[module], (prefix + module).removeprefix(WRAPPER)
        rank = whole_number(f"the rank of {name}", rank_of(name), 1, MAX_RANK)
        scale = lora_scale(alpha_of(name), rank, bool(config.get("use_rslora")))
        a = _read_factor(tensors, f"{prefix}{module}.lora_A.weight", (rank, table[next(iter(rows))].shape[1]))
        b = _read_factor(tensors, f"{prefix}{module}.lora_B.weight", (sum(rows.values()), rank))
        for path, part in zip(rows, np.split(b, np.cumsum([*rows.values()])[:-1]), strict=True):
            factors[path] = (jax.device_put(a.copy()), jax.device_put(part), scale)
    return attach(params, factors)


def _fused(rows: Mapping[str, int], held: Mapping[str, LowRank]) -> tuple[np.ndarray, np.ndarray, float]:
    """One `(a, b, scale)` for a module's weights. Where their `a` differ, ranks add up and `b` is block-diagonal."""
    parts = {path: held[path] for path in rows if path in held}
    first = next(iter(parts.values()))
    shared = all(np.array_equal(w.a, first.a) and w.scale == first.scale for w in parts.values())
    a = np.asarray(first.a) if shared else np.concatenate([w.a for w in parts.values()])
    scale = first.scale if all(w.scale == first.scale for w in parts.values()) else 1.0
    b, row, column = np.zeros((sum(rows.values()), len(a)), np.float32), 0, 0
    for path, count in rows.items():
        if (w := parts.get(path)) is not None:
            b[row : row + count, column : column + len(w.a)] = np.asarray(w.b) * (1 if w.scale == scale else w.scale)
            column += 0 if shared else len(w.a)
        row += count
    return np.ascontiguousarray(a, np.float32), b, scale


def _general_and_patterns(values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    general = Counter(values.values()).most_common(1)[0][0]
    return general, {module: value for module, value in values.items() if value != general}


def _check_destination(target: Path, overwrite: bool) -> None:
    files = {file.name for file in target.iterdir()} if target.exists() else set()
    if files and (CONFIG not in files or files - {CONFIG, WEIGHTS, "README.md"}):  # PEFT writes these three
        raise CombsError(
            f"{target} holds files that are not an adapter's, so it is never replaced; choose another path"
        )
    if files and not overwrite:
        raise CombsError(f"{target} holds an adapter already; to replace it, pass overwrite=True")


def save_lora(
    params: Params,
    path: str | os.PathLike[str],
    *,
    base_model: str | None = None,
    prefix: str = "model.",
    overwrite: bool = False,
) -> None:
    """Writes the adapter alone, as a folder that PEFT and `load_lora` read.

    `base_model` is the name by which PEFT finds the model. `prefix` is what stands before "layers" in transformers.
    """
    held, prefix = adapters(params), prefix.removesuffix(".") + "." if prefix else ""
    tensors, ranks, alphas = dict[str, np.ndarray](), {}, {}
    for module, rows in _modules(params).items():
        if rows.keys() & held.keys():
            a, b, scale = _fused(rows, held)
            name, alpha = prefix + module, scale * len(a)
            tensors |= {f"{WRAPPER}{name}.lora_A.weight": a, f"{WRAPPER}{name}.lora_B.weight": b}
            ranks[name], alphas[name] = len(a), int(alpha) if alpha.is_integer() else alpha
    (rank, rank_pattern), (alpha, alpha_pattern) = _general_and_patterns(ranks), _general_and_patterns(alphas)
    kinds = Counter(name.rpartition(".")[2] for name in ranks)
    everywhere = prefix == "model." and set(kinds.values()) == {len(params.layers)}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None if base_model is None else str(base_model),
        "target_modules": [*(kinds if everywhere else ranks)],
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
    }
    with atomic.replacing(path, lambda target: _check_destination(target, overwrite)) as folder:
        folder.mkdir()
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(tensors, metadata={"format": "pt"}))
        write_json(folder / CONFIG, config)
