"""The table of families: how each one's config, with its own defaults, sets the switches of the one decoder."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from combs_jax.errors import CombsError

Config: TypeAlias = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Family:
    """How a family differs from Llama. Each function takes the config with the defaults filled in."""

    defaults: Config = dataclasses.field(default_factory=dict)  # for absent keys, over Llama's
    switches: Callable[[Config], dict[str, Any]] = lambda config: {}  # fields of the ArchSpec
    slides: Callable[[Config, int], bool] | None = None  # whether a layer does; None: the family has no windows
    rotates: Callable[[Config, int], bool] = lambda config, index: True
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # modules that are not named as in Llama
    rope_kinds: Mapping[str, str] = dataclasses.field(default_factory=dict)  # its own spellings of RoPE kinds
    partial_rotation: bool = False  # whether it obeys partial_rotary_factor


def _sizes(
    vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int | None, positions: int
) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
    }


def _ids(bos: int | None, eos: int | None, pad: int | None) -> dict[str, Any]:
    return {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": pad}


LLAMA_DEFAULTS = {
    **_sizes(32000, 4096, 11008, 32, 32, None, 2048),
    **_ids(1, 2, None),
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
_QWEN = {
    **_sizes(151936, 4096, 22016, 32, 32, 32, 32768),
    **_ids(None, None, None),
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_GEMMA = {**_ids(2, 1, 0), "head_dim": 256, "tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"}
_GEMMA2 = {**_GEMMA, "sliding_window": 4096, "query_pre_attn_scalar": 256, "hidden_activation": "gelu_pytorch_tanh"}
_OUTPUT_NORMS = {"attn_out_norm": "post_attention_layernorm", "mlp_out_norm": "post_feedforward_layernorm"}
_SANDWICH_NORMS = {**_OUTPUT_NORMS, "mlp_norm": "pre_feedforward_layernorm"}

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
}


def activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise CombsError(f"the activation {name!r} is not implemented; the choices are {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _gemma(config: Config) -> dict[str, Any]:
    switches = {"norm_offset": 1.0, "embed_scale": math.sqrt(config["hidden_size"])}
    return switches | ({"activation": "gelu_tanh"} if config["hidden_act"] == "gelu" else {})


def _gemma2(config: Config) -> dict[str, Any]:
    return _gemma(config) | {
        "activation": activation(config["hidden_activation"]),
        "post_norms": True,
        "attn_scale": config["query_pre_attn_scalar"] ** -0.5,
        "attn_softcap": config.get("attn_logit_softcapping"),
        "logit_softcap": config.get("final_logit_softcapping"),
    }


def _granite(config: Config) -> dict[str, Any]:
    return {
        "attn_scale": config.get("attention_multiplier", 1.0),
        "embed_scale": config.get("embedding_multiplier", 1.0),
        "residual_scale": config.get("residual_multiplier", 1.0),
        "logit_scale": 1 / config.get("logits_scaling", 1.0),
    }


def _qwen_slides(config: Config, index: int) -> bool:
    return config["use_sliding_window"] and index >= config["max_window_layers"]


def _smollm3_rotates(config: Config, index: int) -> bool:
    listed = config.get("no_rope_layers")  # despite its name, 1 means rotate
    return bool(listed[index] if listed else (index + 1) % config["no_rope_layer_interval"])


FAMILIES = {
    "llama": Family(),
    "mistral": Family(
        {**_sizes(32000, 4096, 14336, 32, 32, 8, 131072), "sliding_window": 4096},
        slides=lambda config, index: True,
    ),
    "qwen2": Family(_QWEN, lambda config: {"biases": ("q", "k", "v")}, _qwen_slides),
    "qwen3": Family({**_QWEN, "head_dim": 128}, lambda config: {"qk_norm": "head"}, _qwen_slides),
    "gemma": Family({**_GEMMA, **_sizes(256000, 3072, 24576, 28, 16, 16, 8192)}, _gemma),
    "gemma2": Family(
        {
            **_GEMMA2,
            **_sizes(256000, 2304, 9216, 26, 8, 4, 8192),
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        _gemma2,
        slides=lambda config, index: index % 2 == 0,
        names=_SANDWICH_NORMS,
    ),
    "gemma3_text": Family(
        {**_GEMMA2, **_sizes(262208, 2304, 9216, 26, 8, 4, 131072), "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        lambda config: _gemma2(config) | {"qk_norm": "head", "attn_softcap": None},
        slides=lambda config, index: (index + 1) % config.get("sliding_window_pattern", 6) != 0,
        names=_SANDWICH_NORMS,
    ),
    "phi3": Family(
        {
            **_sizes(32064, 3072, 8192, 32, 32, None, 4096),
            **_ids(1, 32000, 32000),
            "rms_norm_eps": 1e-5,
            "original_max_position_embeddings": 4096,
        },
        slides=lambda config, index: True,
        names=dict.fromkeys("qkv", "self_attn.qkv_proj") | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
        rope_kinds={"su": "longrope", "yarn": "longrope"},
        partial_rotation=True,
    ),
    "smollm3": Family(
        {
            **_sizes(128256, 2048, 11008, 36, 16, 4, 32768),
            **_ids(128000, 128001, 128004),
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "no_rope_layer_interval": 4,
        },
        slides=lambda config, index: config.get("use_sliding_window", False) and not _smollm3_rotates(config, index),
        rotates=_smollm3_rotates,
    ),
    "olmo2": Family(
        {"vocab_size": 50304, **_ids(None, 50279, 1), "rms_norm_eps": 1e-5},
        lambda config: {"pre_norms": False, "post_norms": True, "qk_norm": "full"},
        names=_OUTPUT_NORMS,
    ),
    "granite": Family(switches=_granite),
}
ALIASES = {"smollm2": "llama", "ministral": "mistral"}

# Multimodal checkpoints keep their text stack in `text_config`: its family, and whether the head is tied by default.
WRAPPERS = {"gemma3": ("gemma3_text", True), "idefics3": ("llama", False), "smolvlm": ("llama", False)}

_NOT_YET = {
    "a mixture of experts": (
        "mixtral qwen2_moe qwen3_moe phimoe granitemoe olmoe deepseek_v2 deepseek_v3 gpt_oss llama4 llama4_text"
    ),
    "a hybrid of attention and recurrent layers": (
        "jamba bamba falcon_h1 granitemoehybrid lfm2 nemotron_h qwen3_next recurrent_gemma zamba2"
    ),
}


def register_family(model_type: str, family: Family) -> None:
    """Makes checkpoints whose config names `model_type` load as `family`."""
    if not isinstance(family, Family):
        raise CombsError(f"a family must be a combs_jax.Family, not a {type(family).__name__}")
    FAMILIES[model_type] = family


def find_family(model_type: Any) -> tuple[str, Family]:
    """A family's own name and its entry."""
    if not isinstance(model_type, str):
        raise CombsError("the config has no model_type, so its architecture is unknown")
    name = model_type if model_type in FAMILIES else ALIASES.get(model_type, model_type)
    if name in FAMILIES:
        return name, FAMILIES[name]
    for kind, names in _NOT_YET.items():
        if name in names.split():
            raise CombsError(f"the architecture {name!r} is {kind}, which is not implemented yet")
    raise CombsError(
        f"unknown architecture {name!r}. The known ones are {', '.join([*FAMILIES, *WRAPPERS])}; "
        "combs_jax.register_family adds another"
    )
