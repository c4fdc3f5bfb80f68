"""Pure, fast JAX functions for Llama-like language models."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Each name is imported on first use, so a script pays only for the parts that it calls.
_MODULES = {
    "errors": ["CombsError"],
    "spec": ["ArchSpec", "LayerSpec", "Rope"],
    "params": ["ModelInfo", "Params", "init_params"],
    "quant": ["Packed"],
    "quantization": ["dequantize", "quantize"],
    "cache": ["Cache", "init_cache", "repeat_rows", "reset", "rewind", "select_rows"],
    "kernels": ["plain_jax"],
    "model": ["decode", "embed", "forward", "hidden_states", "pad", "prefill", "unembed"],
    "convert": [
        "Family",
        "from_tensors",
        "load",
        "load_spec",
        "load_tokenizer",
        "register_family",
        "save",
        "to_tensors",
    ],
    "text": ["Tokenizer"],
    "generation": ["Generation", "generate", "stream"],
    "evaluation": ["Score", "compare", "perplexity", "score", "sentence_embeddings"],
    "research": [
        "Capture",
        "add_lora",
        "capture",
        "final_norm",
        "load_lora",
        "lora_factors",
        "loss",
        "merge_lora",
        "patch",
        "remat",
        "save_lora",
        "steer",
        "unpatch",
        "with_factors",
    ],
}
_HOME = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
