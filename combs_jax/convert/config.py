"""Resolving a Hugging Face config, in the old or the version 5 spelling, into an ArchSpec and a ModelInfo."""

import math
from collections.abc import Mapping
from typing import Any

from combs_jax.convert.families import LLAMA_DEFAULTS, WRAPPERS, Config, Family, activation, find_family
from combs_jax.errors import CombsError, whole_number
from combs_jax.params import ModelInfo
from combs_jax.spec import MAX_LAYERS, MAX_LENGTH, ArchSpec, LayerSpec, Rope

_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
BIAS_KEYS = {"attention_bias": ("q", "k", "v", "o"), "mlp_bias": ("gate", "up", "down")}
_FLAGS = ("tie_word_embeddings", "use_sliding_window", "is_causal", *BIAS_KEYS)

# Keys that change the mathematics whenever they are set, and what they mean.
_REFUSED = {
    "quantization_config": "this quantization is not implemented. Load the original checkpoint or a GGUF file",
    "quantization": "its weights are quantized for MLX. Load the original checkpoint or a GGUF file",
    "use_bidirectional_attention": "only causal attention is implemented",
    "rope_interleaved": "interleaved rotation is not implemented for safetensors",
    "use_mrope": "multimodal rotation is not implemented",
}


def resolve_config(config: Config, generation: Config | None = None) -> tuple[ArchSpec, ModelInfo]:
    """The spec and info that a config.json, and a generation_config.json if there is one, describe."""
    if not isinstance(config, Mapping):
        raise CombsError(
            f"a config must be a dict, not a {type(config).__name__}; call .to_dict() on one from transformers"
        )
    try:
        config = _text_config(config)
        name, family = find_family(config.get("model_type"))
        config = {**LLAMA_DEFAULTS, **family.defaults, **config}
        spec = _spec(config, family)
        return spec, _info(name, spec, {**config, **_set(generation or {}, _ID_KEYS)})
    except KeyError as error:
        raise CombsError(f"the config lacks the key {error}") from error
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
        raise CombsError(f"the config holds a value of the wrong kind: {error}") from error


def _set(config: Config, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: config[key] for key in keys if config.get(key) is not None}


def _text_config(config: Config) -> Config:
    if config.get("model_type") not in WRAPPERS:
        return config
    inner, tied = WRAPPERS[config["model_type"]]
    outer = {"tie_word_embeddings": tied} | _set(config, ("tie_word_embeddings", *_ID_KEYS, *_REFUSED))
    # transformers' multimodal Gemma never applies the final softcap.
    return {"model_type": inner, **(config.get("text_config") or {}), **outer, "final_logit_softcapping": None}


def _spec(config: Config, family: Family) -> ArchSpec:
    for key, reason in _REFUSED.items():
        if config.get(key):
            raise CombsError(f"the config sets {key}: {reason}")
    for key, value in config.items():
        if key in _FLAGS and isinstance(value, str):  # "false" would count as true
            raise CombsError(f"{key} must be true or false, without quotes, not {value!r}")
    if config.get("is_causal") is False:
        raise CombsError("the config turns is_causal off: only causal attention is implemented")
    for key in ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads"):
        whole_number(key, config[key], 1)
    heads = config["num_attention_heads"]
    count = whole_number("num_hidden_layers", config["num_hidden_layers"], 1, MAX_LAYERS)
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    fields = {
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"],
        "num_heads": heads,
        "num_kv_heads": config["num_key_value_heads"] or heads,
        "head_dim": head_dim,
        "layers": tuple(_layer(config, family, index, head_dim) for index in range(count)),
        "head": "tied" if config["tie_word_embeddings"] else "separate",
        "activation": activation(config["hidden_act"]),
        "norm_eps": config["rms_norm_eps"],
        "biases": tuple(name for key in family.bias_keys if config.get(key) for name in BIAS_KEYS[key]),
    }
    return ArchSpec(**fields | family.switches(config))


def _layer(config: Config, family: Family, index: int, head_dim: int) -> LayerSpec:
    if types := config.get("layer_types"):
        if len(types) != config["num_hidden_layers"]:
            raise CombsError(f"layer_types has {len(types)} entries for {config['num_hidden_layers']} layers")
        if types[index] not in ("full_attention", "sliding_attention"):
            raise CombsError(f"layer {index} is of the type {types[index]!r}, which is not implemented")
        if types[index] == "sliding_attention" and family.slides is None:
            raise CombsError(f"layer_types gives layer {index} a sliding window, but this family has none")
    slides = family.slides is not None and (
        types[index] == "sliding_attention" if types else family.slides(config, index)
    )
    rope = _rope(config, family, _rope_parameters(config, slides), head_dim) if family.rotates(config, index) else None
    return LayerSpec(rope, config.get("sliding_window") if slides else None)


def _rope_parameters(config: Config, slides: bool) -> Config:
    """One layer's RoPE settings in the version 5 spelling."""
    stored, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if "full_attention" in scaling:  # version 5 keeps rope_scaling as another name for rope_parameters
        stored, scaling = scaling, {}
    nested = "full_attention" in stored or "sliding_attention" in stored
    own = (
        (stored.get("sliding_attention" if slides else "full_attention") or {}) if nested else {} if scaling else stored
    )
    if slides and "rope_local_base_freq" in config:
        return {"rope_theta": config["rope_local_base_freq"], **(own if nested else {})}
    return {"rope_theta": config["rope_theta"], **own, **scaling}


def _rope(config: Config, family: Family, given: Config, head_dim: int) -> Rope:
    given = {key: value for key, value in given.items() if value is not None}
    kind = given.get("rope_type") or given.get("type")
    if not kind and (given.get("factor", 1) != 1 or "long_factor" in given):
        raise CombsError("the config's RoPE scaling has a factor but no rope_type to say what it means")
    kind = family.rope_kinds.get(kind or "", kind or "default")
    part = given.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1.0
    if part != 1 and not family.partial_rotation and kind != "default":
        raise CombsError(f"partial_rotary_factor with {kind} scaling is not defined for this family")
    base: dict[str, Any] = {
        "theta": float(given["rope_theta"]),
        "dims": int(head_dim * part) if family.partial_rotation else head_dim,
    }
    longest = config["max_position_embeddings"]
    original = (
        config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings") or longest
    )
    fields: dict[str, Any]
    match kind:
        case "default":
            fields = {}
        case "linear":
            fields = {"factor": given["factor"]}
        case "dynamic":
            fields = {"factor": given["factor"], "original_length": longest}
        case "llama3":
            fields = {key: given[key] for key in ("factor", "low_freq_factor", "high_freq_factor")}
            fields["original_length"] = original
        case "yarn":
            fields = {"factor": given.get("factor", longest / original), "original_length": original}
            fields |= _set(given, ("beta_fast", "beta_slow", "truncate"))
            fields["attention_factor"] = given.get("attention_factor") or yarn_gain(fields["factor"], given)
        case "longrope":
            factor = given.get("factor", longest / original)
            gain = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
            fields = {"original_length": original, "attention_factor": given.get("attention_factor", gain)}
            fields |= {"divisors": tuple(given["short_factor"]), "long_divisors": tuple(given["long_factor"])}
        case _:
            raise CombsError(
                f"the RoPE kind {kind!r} is not implemented; the choices are linear, dynamic, llama3, yarn, longrope"
            )
    return Rope(**base, kind=kind, **fields)


def yarn_gain(factor: float, given: Config) -> float:
    """What YaRN multiplies cos and sin by, when the config does not say."""

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    if given.get("mscale") and given.get("mscale_all_dim"):
        return gain(given["mscale"]) / gain(given["mscale_all_dim"])
    return gain(1)


def _info(family: str, spec: ArchSpec, config: Config) -> ModelInfo:
    bos, eos, pad = (config[key] for key in _ID_KEYS)
    context = whole_number("max_position_embeddings", config["max_position_embeddings"], 1)
    for rope in {layer.rope for layer in spec.layers}:
        if rope and rope.kind in ("dynamic", "yarn"):
            context = max(context, int(rope.factor * rope.original_length))

    def token(key: str, value: Any) -> int | None:
        """Released configs say "none" with -1, or with a default from a larger vocabulary."""
        return None if value is None or not 0 <= whole_number(key, value, -(2**31)) < spec.vocab_size else int(value)

    stops = (token("eos_token_id", one) for one in (eos if isinstance(eos, list | tuple) else [eos]))
    eos_ids = tuple(one for one in stops if one is not None)
    return ModelInfo(family, token("bos_token_id", bos), eos_ids, token("pad_token_id", pad), min(context, MAX_LENGTH))
