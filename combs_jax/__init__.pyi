# The public names. `__init__.py` reads this file, and imports each on first use.
from .cache import Cache, init_cache, repeat_rows, reset, rewind, select_rows
from .convert import Family, from_tensors, load, load_spec, load_tokenizer, register_family, save, to_tensors
from .errors import CombsError
from .evaluation import Comparison, Perplexity, Score, compare, perplexity, score, sentence_embeddings
from .generation import Generation, History, PromptCache, generate, stream
from .kernels import plain_jax
from .model import decode, embed, forward, hidden_states, pad, prefill, unembed
from .params import ModelInfo, Params, init_params
from .quant import Packed
from .quantization import dequantize, quantize
from .research import (
    Capture,
    add_lora,
    capture,
    final_norm,
    load_lora,
    lora_factors,
    loss,
    merge_lora,
    patch,
    remat,
    save_lora,
    steer,
    unpatch,
    with_factors,
)
from .sharding import shard
from .spec import ArchSpec, LayerSpec, Rope
from .text import Tokenizer

__version__: str
__all__ = [
    "ArchSpec",
    "Cache",
    "Capture",
    "CombsError",
    "Comparison",
    "Family",
    "Generation",
    "History",
    "LayerSpec",
    "ModelInfo",
    "Packed",
    "Params",
    "Perplexity",
    "PromptCache",
    "Rope",
    "Score",
    "Tokenizer",
    "add_lora",
    "capture",
    "compare",
    "decode",
    "dequantize",
    "embed",
    "final_norm",
    "forward",
    "from_tensors",
    "generate",
    "hidden_states",
    "init_cache",
    "init_params",
    "load",
    "load_lora",
    "load_spec",
    "load_tokenizer",
    "lora_factors",
    "loss",
    "merge_lora",
    "pad",
    "patch",
    "perplexity",
    "plain_jax",
    "prefill",
    "quantize",
    "register_family",
    "remat",
    "repeat_rows",
    "reset",
    "rewind",
    "save",
    "save_lora",
    "score",
    "select_rows",
    "sentence_embeddings",
    "shard",
    "steer",
    "stream",
    "to_tensors",
    "unembed",
    "unpatch",
    "with_factors",
]
