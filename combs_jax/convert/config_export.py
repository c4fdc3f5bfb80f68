"""From a spec back to a Hugging Face config, checked by resolving that config again."""

import dataclasses
import math
from typing import Any

import numpy as np

from combs_jax.convert.config import BIAS_KEYS, resolve_config
from combs_jax.convert.families import FAMILIES, activation_name
from combs_jax.errors import CombsError
from combs_jax.model.rope import fixed_frequencies
from combs_jax.params import ModelInfo
from combs_jax.spec import MAX_LENGTH, ArchSpec, Rope

_ROPE_KEYS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow"),
    "longrope": ("attention_factor",),
}


def token_ids(info: ModelInfo) -> dict[str, Any]:
    eos = info.eos_ids[0] if len(info.eos_ids) == 1 else list(info.eos_ids) or None
    return {"bos_token_id": info.bos_id, "eos_token_id": eos, "pad_token_id": info.pad_id}


def _undivided(rope: Rope | None, context: int) -> Rope | None:
    """A config has no place for bare divisors. They are Llama 3's, or else longrope's with both lists alike."""
    if rope is None or rope.kind != "divided":
        return rope
    for original in (8192, *(2**power for power in range(1, MAX_LENGTH.bit_length()))):
        llama3 = Rope(rope.theta, rope.dims, "llama3", max(rope.divisors), original)
        if rope.attention_factor == 1 and np.allclose(fixed_frequencies(llama3), fixed_frequencies(rope), 2e-6, 0):
            return llama3
    return dataclasses.replace(rope, kind="longrope", original_length=context, long_divisors=rope.divisors)


def _rope_keys(rope: Rope, head_dim: int, context: int) -> dict[str, Any]:
    """In the old spelling, which every release of transformers reads."""
    keys: dict[str, Any] = {"rope_theta": float(rope.theta)}
    if rope.dims != head_dim:
        part = rope.dims / head_dim  # readers round the product down
        keys["partial_rotary_factor"] = part if int(part * head_dim) == rope.dims else math.nextafter(part, 1)
    if rope.kind == "default":
        return keys
    scaling: dict[str, Any] = {"rope_type": rope.kind} | {
        key: float(getattr(rope, key)) for key in _ROPE_KEYS[rope.kind]
    }
    if rope.kind == "dynamic":
        keys["max_position_embeddings"] = rope.original_length
    elif rope.kind != "linear":
        scaling["original_max_position_embeddings"] = rope.original_length
    if rope.kind == "yarn" and not rope.truncate:
        scaling["truncate"] = False
    if rope.kind == "longrope":
        keys["original_max_position_embeddings"] = rope.original_length
        scaling["factor"] = max(context / rope.original_length, 1.0)
        scaling |= {"short_factor": list(rope.divisors), "long_factor": list(rope.long_divisors)}
    return keys | {"rope_scaling": scaling}


def _config(spec: ArchSpec, info: ModelInfo, name: str) -> dict[str, Any]:
    family = FAMILIES[name]
    config: dict[str, Any] = {
        "model_type": name,
        **({"architectures": [f"{family.architecture}ForCausalLM"]} if family.architecture else {}),
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_hidden_layers": len(spec.layers),
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_kv_heads,
        "head_dim": spec.head_dim,
        "hidden_act": activation_name(spec),
        "rms_norm_eps": float(spec.norm_eps),
        "tie_word_embeddings": spec.head == "tied",
        "max_position_embeddings": info.context_length,
        **{key: BIAS_KEYS[key][0] in spec.biases for key in family.bias_keys},
        **token_ids(info),
    }
    if family.slides:
        config["sliding_window"] = next((layer.window for layer in spec.layers if layer.window), None)
    global_first = sorted(spec.layers, key=lambda layer: layer.window is not None)
    if rope := next((layer.rope for layer in global_first if layer.rope), None):
        config |= _rope_keys(rope, spec.head_dim, info.context_length)
    return config | family.export(spec)


def _difference(ours: Any, theirs: Any, name: str = "spec") -> str | None:
    """The first field in which two specs differ by more than float32's rounding."""
    if dataclasses.is_dataclass(ours) and dataclasses.is_dataclass(theirs):
        fields = [field.name for field in dataclasses.fields(ours)]
        parts = [(getattr(ours, field), getattr(theirs, field), f"{name}.{field}") for field in fields]
    elif name == "spec.layers":
        parts = [(*pair, f"{name}[{index}]") for index, pair in enumerate(zip(ours, theirs, strict=True))]
    else:
        close = isinstance(ours, float) and isinstance(theirs, float) and math.isclose(ours, theirs, rel_tol=2e-7)
        return None if close or ours == theirs else f"{name} = {ours!r}"
    return next(filter(None, (_difference(*part) for part in parts)), None)


def export_config(spec: ArchSpec, info: ModelInfo) -> tuple[str, dict[str, Any]]:
    """A family and a config that mean `spec`: the model's own family, or the first that fits if it has none."""
    ropes = {rope: _undivided(rope, info.context_length) for rope in {layer.rope for layer in spec.layers}}
    spec = dataclasses.replace(
        spec,
        layers=tuple(dataclasses.replace(layer, rope=ropes[layer.rope]) for layer in spec.layers),
        head="tied" if spec.head == "tied" else "separate",
        attn_scale=spec.score_scale,
    )
    reasons = []
    for name in [info.family] if info.family in FAMILIES else FAMILIES:
        assert name is not None
        try:
            config = _config(spec, info, name)
            again, _ = resolve_config(config)
        except CombsError as error:
            reasons.append(f"{name} ({error})")
            continue
        if (field := _difference(spec, dataclasses.replace(again, attn_scale=again.score_scale))) is None:
            return name, config
        reasons.append(f"{name} ({field})")
    others = ", nor that of any other family" * (len(reasons) > 1)
    raise CombsError(f"this model does not fit the config of {reasons[0]}{others}; save it with format='orbax'")
