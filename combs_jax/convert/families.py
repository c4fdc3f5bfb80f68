"""The table of families: how each one's config, with its own defaults, sets the switches of the one decoder."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from combs_jax.errors import CombsError
from combs_jax.spec import ArchSpec

Config: TypeAlias = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Family:
    """How a family differs from Llama. A function's `config` has the defaults filled in."""

    defaults: Config = dataclasses.field(default_factory=dict)  # for absent keys, over Llama's
    switches: Callable[[Config], dict[str, Any]] = lambda config: {}  # fields of the ArchSpec
    slides: Callable[[Config, int], bool] | None = None  # whether a layer does; None: the family has no windows
    rotates: Callable[[Config, int], bool] = lambda config, index: True
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # modules that are not named as in Llama
    rope_kinds: Mapping[str, str] = dataclasses.field(default_factory=dict)  # its own spellings of RoPE kinds
    partial_rotation: bool = False  # whether it obeys partial_rotary_factor
    bias_keys: tuple[str, ...] = ("attention_bias", "mlp_bias")  # those that it obeys
    export: Callable[[ArchSpec], dict[str, Any]] = lambda spec: {}  # `switches` backwards: its own config keys
    architecture: str | None = None  # what stands before "ForCausalLM" in its class's name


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
_ATTENTION_BIAS = ("attention_bias",)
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


def activation_name(spec: ArchSpec) -> str:
    return next(name for name, ours in ACTIVATIONS.items() if ours == spec.activation)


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


def _export_llama(spec: ArchSpec) -> dict[str, Any]:
    if spec.hidden_size % spec.num_heads:
        raise CombsError(f"transformers wants hidden_size, {spec.hidden_size}, to be a multiple of the heads")
    return {}


def _export_windows(spec: ArchSpec) -> dict[str, Any]:
    return {"layer_types": ["sliding_attention" if layer.window else "full_attention" for layer in spec.layers]}


def _export_mistral(spec: ArchSpec) -> dict[str, Any]:
    if len({layer.window for layer in spec.layers}) == 1:
        return {}
    return _export_windows(spec) | {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}


def _export_qwen(spec: ArchSpec) -> dict[str, Any]:
    return _export_windows(spec) | {"use_sliding_window": any(layer.window for layer in spec.layers)}


def _export_gemma2(spec: ArchSpec) -> dict[str, Any]:
    return {
        **_export_llama(spec),
        **_export_windows(spec),
        "sliding_window": max(layer.window or 0 for layer in spec.layers) or 4096,  # it must be a number
        "hidden_activation": activation_name(spec),
        "query_pre_attn_scalar": max(round(spec.score_scale**-2), 1),
        "attn_logit_softcapping": spec.attn_softcap and float(spec.attn_softcap),
        "final_logit_softcapping": spec.logit_softcap and float(spec.logit_softcap),
    }


def _export_gemma3(spec: ArchSpec) -> dict[str, Any]:
    local = [layer.rope.theta for layer in spec.layers if layer.window and layer.rope]
    return _export_gemma2(spec) | ({"rope_local_base_freq": local[0]} if local else {})


def _export_phi3(spec: ArchSpec) -> dict[str, Any]:
    if any(layer.rope and layer.rope.kind not in ("default", "longrope") for layer in spec.layers):
        raise CombsError("transformers takes no RoPE scaling but longrope for it")
    return {}


def _export_smollm3(spec: ArchSpec) -> dict[str, Any]:
    return _export_qwen(spec) | {"no_rope_layers": [int(layer.rope is not None) for layer in spec.layers]}


def _export_granite(spec: ArchSpec) -> dict[str, Any]:
    return {
        "attention_multiplier": spec.score_scale,
        "embedding_multiplier": spec.embed_scale,
        "residual_multiplier": spec.residual_scale,
        "logits_scaling": 1 / spec.logit_scale,
    }


FAMILIES = {
    "llama": Family(export=_export_llama, architecture="Llama"),
    "mistral": Family(
        {**_sizes(32000, 4096, 14336, 32, 32, 8, 131072), "sliding_window": 4096},
        slides=lambda config, index: True,
        bias_keys=(),
        export=_export_mistral,
        architecture="Mistral",
    ),
    "qwen2": Family(
        _QWEN,
        lambda config: {"biases": ("q", "k", "v")},
        _qwen_slides,
        bias_keys=(),
        export=_export_qwen,
        architecture="Qwen2",
    ),
    "qwen3": Family(
        {**_QWEN, "head_dim": 128},
        lambda config: {"qk_norm": "head"},
        _qwen_slides,
        bias_keys=_ATTENTION_BIAS,
        export=_export_qwen,
        architecture="Qwen3",
    ),
    "gemma": Family(
        {**_GEMMA, **_sizes(256000, 3072, 24576, 28, 16, 16, 8192)},
        _gemma,
        bias_keys=_ATTENTION_BIAS,
        architecture="Gemma",
    ),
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
        bias_keys=_ATTENTION_BIAS,
        export=_export_gemma2,
        architecture="Gemma2",
    ),
    "gemma3_text": Family(
        {**_GEMMA2, **_sizes(262208, 2304, 9216, 26, 8, 4, 131072), "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        lambda config: _gemma2(config) | {"qk_norm": "head", "attn_softcap": None},
        slides=lambda config, index: (index + 1) % config.get("sliding_window_pattern", 6) != 0,
        names=_SANDWICH_NORMS,
        bias_keys=_ATTENTION_BIAS,
        export=_export_gemma3,
        architecture="Gemma3",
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
        bias_keys=(),
        export=_export_phi3,
        architecture="Phi3",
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
        export=_export_smollm3,
        architecture="SmolLM3",
    ),
    "olmo2": Family(
        {"vocab_size": 50304, **_ids(None, 50279, 1), "rms_norm_eps": 1e-5},
        lambda config: {"pre_norms": False, "post_norms": True, "qk_norm": "full"},
        names=_OUTPUT_NORMS,
        bias_keys=_ATTENTION_BIAS,
        architecture="Olmo2",
    ),
    "granite": Family(switches=_granite, export=_export_granite, architecture="Granite"),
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
    if not isinstance(model_type, str) or not isinstance(family, Family):
        raise CombsError("register_family takes a config's model_type, and then a combs_jax.Family")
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
