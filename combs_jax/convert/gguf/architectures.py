"""llama.cpp's architectures: what each one fixes, and what it calls its tensors."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from combs_jax.params import weight_table
from combs_jax.spec import PROJECTIONS, ArchSpec


@dataclasses.dataclass(frozen=True)
class Architecture:
    families: tuple[str, ...]  # that are written as this; a file from elsewhere loads as the first
    interleaved: bool = False  # each head's Q and K rows stand in rotated pairs
    fused: bool = False  # Q, K and V are one tensor, and so are gate and up
    period: int = 0  # all layers slide but the last of each period; 0: llama.cpp has no windows here
    layers_of_27b: int = 0  # how llama.cpp knows the one size whose scores are scaled by hidden / heads
    rope_tensors: tuple[str, ...] = ()
    # What llama.cpp can load:
    biases: tuple[str, ...] = ()
    heads: tuple[str, ...] = ("separate", "tied")
    any_head_dim: bool = True  # or only hidden / heads


DIVISORS, SHORT, LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"

ARCHITECTURES = {
    "llama": Architecture(("llama", "mistral"), interleaved=True, rope_tensors=(DIVISORS,), biases=PROJECTIONS),
    "qwen2": Architecture(("qwen2",), biases=("q", "k", "v"), any_head_dim=False),
    "qwen3": Architecture(("qwen3",)),
    "gemma": Architecture(("gemma",), heads=("tied",)),
    "gemma2": Architecture(("gemma2",), period=2, layers_of_27b=46, heads=("tied",)),
    "gemma3": Architecture(("gemma3_text",), period=6, layers_of_27b=62),
    "phi3": Architecture(("phi3",), fused=True, rope_tensors=(SHORT, LONG), any_head_dim=False),
    "smollm3": Architecture(("smollm3",), interleaved=True),
    "olmo2": Architecture(("olmo2",), heads=("separate",), any_head_dim=False),
    "granite": Architecture(("granite",), interleaved=True, rope_tensors=(DIVISORS,), biases=PROJECTIONS),
}

_NAMES = {
    "embed": "token_embd",
    "final_norm": "output_norm",
    "head": "output",
    **{name: f"attn_{name}" for name in ("q", "k", "v", "q_norm", "k_norm")},
    "o": "attn_output",
    **{name: f"ffn_{name}" for name in ("gate", "up", "down")},
    "attn_norm": "attn_norm",
    "mlp_norm": "ffn_norm",
    "attn_out_norm": "post_attention_norm",
    "mlp_out_norm": "post_ffw_norm",
}
_FUSED_NAMES = dict.fromkeys("qkv", "attn_qkv") | {"gate": "ffn_up"}


def tensor_name(path: str, fused: bool = False) -> str:
    """The file's name for the weight at `path`, such as "layers.0.q_bias"."""
    *place, name = path.split(".")
    module = name.removesuffix("_bias")
    stem = (_NAMES | _FUSED_NAMES if fused else _NAMES)[module]
    return f"{f'blk.{place[1]}.' if place else ''}{stem}.{'weight' if module == name else 'bias'}"


def layout(spec: ArchSpec, architecture: Architecture, stored: Collection[str] = ()) -> dict[str, list[str]]:
    """The paths of the weights in each tensor, stacked by rows. The `stored` names decide whether QKV is fused."""
    tensors = defaultdict(list)
    for path in weight_table(spec):
        apart, together = tensor_name(path), tensor_name(path, fused=True)
        fused = apart not in stored and (architecture.fused or ("qkv" in together and together in stored))
        tensors[together if fused else apart].append(path)
    return dict(tensors)


def reorder_rows(
    rows: np.ndarray, path: str, spec: ArchSpec, architecture: Architecture, *, to_file: bool
) -> np.ndarray:
    """Moves each head's Q or K rows between our two rotated halves and llama.cpp's neighbouring pairs."""
    if not architecture.interleaved or path.rpartition(".")[2] not in ("q", "k", "q_bias", "k_bias"):
        return rows
    split = (2, spec.head_dim // 2) if to_file else (spec.head_dim // 2, 2)
    return rows.reshape(-1, *split, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
