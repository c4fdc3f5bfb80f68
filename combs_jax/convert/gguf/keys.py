"""The spec and info that a file's keys and tensor shapes describe, by llama.cpp's conventions."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from combs_jax.convert.builder import StoredTensor
from combs_jax.convert.config import resolve_config, yarn_gain
from combs_jax.convert.gguf.architectures import ARCHITECTURES, DIVISORS, LONG, SHORT, tensor_name
from combs_jax.convert.gguf.header import Metadata, shortest
from combs_jax.convert.gguf.vocabulary import TOKENS, special_id, stop_ids
from combs_jax.convert.static import from_plain, to_plain
from combs_jax.errors import CombsError, whole_number
from combs_jax.params import ModelInfo
from combs_jax.spec import MAX_LAYERS, MAX_LENGTH, PROJECTIONS, ArchSpec, LayerSpec, Rope

# JSON: for each field that llama.cpp's keys lose, what they give and what it was.
CORRECTIONS = "combs_jax.corrections"

# Keys that change the mathematics whenever they are set.
_REFUSED = {
    "expert_count": "a mixture of experts",
    "attention.max_alibi_bias": "ALiBi",
    "attention.clamp_kqv": "clamping of Q, K and V",
    "rope.dimension_sections": "multimodal rotation",
    "rope.scaling.alpha": "this RoPE scaling",
    "rope.scaling.yarn_log_multiplier": "this variant of YaRN",
}


@dataclasses.dataclass
class _Model:
    """One architecture's keys, without their prefix, and its tensors."""

    name: str
    metadata: Metadata
    tensors: Mapping[str, StoredTensor]

    def get(self, key: str, kind: type, *default: Any) -> Any:
        return self.metadata.value(f"{self.name}.{key}", kind, *default)

    def size(self, key: str, measured: int | None) -> int:
        """A size from its key, or else as the tensors have it."""
        value = self.metadata.get(f"{self.name}.{key}")
        if isinstance(value, list) and len(set(value)) == 1:  # one for each layer
            value = value[0]
        elif not isinstance(value, int):
            value = self.get(key, int, measured) if measured else self.get(key, int)
        return whole_number(f"{self.name}.{key}", value, 1)

    def extent(self, name: str, axis: int) -> int:
        """Of a weight, or 0 if it is absent."""
        tensor = self.tensors.get(f"{name}.weight")
        return tensor.shape[axis] if tensor else 0

    def divisors(self, name: str, dims: int) -> tuple[float, ...]:
        if name not in self.tensors or self.tensors[name].shape != (dims // 2,):
            raise CombsError(f"it needs the tensor {name}, of shape {(dims // 2,)}")
        return tuple(map(shortest, self.tensors[name].read()))


def _sizes(model: _Model) -> dict[str, int]:
    """Under the names of a Hugging Face config."""
    hidden = model.size("embedding_length", model.extent("token_embd", -1))
    attended = model.extent("blk.0.attn_output", -1) or hidden
    stated = model.get("attention.key_length", int, 0)
    heads = model.size("attention.head_count", attended // stated if stated else None)
    head_dim = model.size("attention.key_length", attended // heads)
    if model.size("attention.value_length", head_dim) != head_dim:
        raise CombsError("its keys and values differ in size, which is not implemented")
    keyed = model.extent("blk.0.attn_k", 0) or max(model.extent("blk.0.attn_qkv", 0) - attended, 0) // 2
    blocks = [int(found[1]) for name in model.tensors if (found := re.match(r"blk\.([0-9]{1,9})\.", name))]
    vocabulary = model.extent("token_embd", 0) or model.size("vocab_size", len(model.metadata.array(TOKENS, str, [])))
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": model.size("feed_forward_length", model.extent("blk.0.ffn_down", -1)),
        "num_hidden_layers": whole_number(
            "the number of layers", model.size("block_count", max(blocks, default=-1) + 1), 1, MAX_LAYERS
        ),
        "num_attention_heads": heads,
        "num_key_value_heads": model.size("attention.head_count_kv", keyed // head_dim or heads),
        "head_dim": head_dim,
    }


def _switches(model: _Model, sizes: dict[str, int]) -> dict[str, Any]:
    """The ArchSpec fields that the keys and tensors set. The family fixes the others."""
    biases = [
        name
        for name in PROJECTIONS
        if any(tensor_name(f"layers.0.{name}_bias", fused) in model.tensors for fused in (False, name in "qkv"))
    ]
    if ARCHITECTURES[model.name].fused and "up" in biases:
        biases.append("gate")
    fields: dict[str, Any] = {
        "head": "separate" if "output.weight" in model.tensors else "tied",
        "biases": tuple(biases + ["head"] * ("output.bias" in model.tensors)),
        "norm_eps": model.get("attention.layer_norm_rms_epsilon", float),
    }
    if large := ARCHITECTURES[model.name].layers_of_27b:
        narrow = sizes["hidden_size"] / sizes["num_attention_heads"]
        fields["attn_scale"] = (narrow if sizes["num_hidden_layers"] == large else sizes["head_dim"]) ** -0.5
        fields["logit_softcap"] = model.get("final_logit_softcapping", float, 30.0 * (model.name == "gemma2")) or None
    if model.name == "gemma2":
        fields["attn_softcap"] = model.get("attn_logit_softcapping", float, 50.0)
    if model.name == "granite":
        fields["attn_scale"] = model.get("attention.scale", float, 0.0) or None
        fields["embed_scale"] = model.get("embedding_scale", float, 0.0) or 1.0
        fields["residual_scale"] = model.get("residual_scale", float, 0.0) or 1.0
        fields["logit_scale"] = 1 / (model.get("logit_scale", float, 0.0) or 1.0)
    return fields


def _rope(model: _Model, head_dim: int, context: int) -> Rope:
    dims = model.get("rope.dimension_count", int, head_dim)
    if dims != head_dim and model.name != "phi3":
        raise CombsError(f"it rotates {dims} of a head's {head_dim} dimensions, which only phi3 can do")
    gain = model.get("rope.scaling.attn_factor", float, 1.0)
    rope = Rope(model.get("rope.freq_base", float, 1e4), dims, attention_factor=gain)
    kind = model.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise CombsError(f"the RoPE scaling {kind[:80]!r} is not implemented")
    factor = model.get("rope.scaling.factor", float, model.get("rope.scale_linear", float, 0.0))
    factor = factor if factor and kind in ("linear", "yarn") else 1.0
    original = model.get("rope.scaling.original_context_length", int, context)
    stored = [name for name in (DIVISORS, SHORT, LONG) if name in model.tensors]
    if stored and ((DIVISORS in stored and len(stored) > 1) or factor != 1):
        raise CombsError(f"it has {stored[0]} and a second RoPE scaling, which together are not implemented")
    if DIVISORS in stored:
        return dataclasses.replace(rope, kind="divided", divisors=model.divisors(DIVISORS, dims))
    if stored or kind == "longrope":
        short, long = model.divisors(SHORT, dims), model.divisors(LONG, dims)
        return dataclasses.replace(rope, kind="longrope", original_length=original, divisors=short, long_divisors=long)
    if kind == "yarn":
        return dataclasses.replace(
            rope,
            kind="yarn",
            factor=factor,
            original_length=original,
            attention_factor=gain * model.get("rope.scaling.yarn_attn_factor", float, yarn_gain(factor, {})),
            beta_fast=model.get("rope.scaling.yarn_beta_fast", float, rope.beta_fast),
            beta_slow=model.get("rope.scaling.yarn_beta_slow", float, rope.beta_slow),
        )
    return rope if factor == 1 else dataclasses.replace(rope, kind="linear", factor=factor)


def sliding_layers(period: int, count: int) -> list[bool]:
    return [period == 0 or index % period < period - 1 for index in range(count)]


def _layers(model: _Model, rope: Rope, count: int) -> tuple[LayerSpec, ...]:
    window = model.get("attention.sliding_window", int, 4096 * (model.name == "gemma2")) or None
    if (period := ARCHITECTURES[model.name].period) and window:
        if isinstance(slides := model.metadata.get(f"{model.name}.attention.sliding_window_pattern"), list):
            if len(slides) != count:
                raise CombsError(f"its sliding_window_pattern has {len(slides)} entries for {count} layers")
        else:
            slides = sliding_layers(model.get("attention.sliding_window_pattern", int, period), count)
        unscaled = Rope(1e4, rope.dims, attention_factor=model.get("rope.scaling.attn_factor", float, 1.0))
        local = rope if model.name == "gemma2" else unscaled
        local = dataclasses.replace(local, theta=model.get("rope.freq_base_swa", float, local.theta))
        return tuple(LayerSpec(local, window) if sliding else LayerSpec(rope) for sliding in slides)
    if model.name == "olmo2" and window:
        raise CombsError("it is OLMo 3, which is not implemented")
    if model.name == "smollm3":
        return tuple(LayerSpec(rope if (index + 1) % 4 else None) for index in range(count))
    if model.name == "granite" and not model.get("rope.scaling.finetuned", bool, True):
        return (LayerSpec(None),) * count
    # llama.cpp ignores Phi's window, but the model was trained with it.
    return (LayerSpec(rope, window if model.name == "phi3" else None),) * count


def architecture_name(metadata: Metadata) -> str:
    """Refuses what the keys alone show not to be implemented."""
    name = metadata.value("general.architecture", str)
    if (kind := metadata.value("general.type", str, "model")) != "model":
        raise CombsError(f"it is of the type {kind[:80]!r}, not a language model")
    for key, meaning in _REFUSED.items():
        if metadata.get(f"{name}.{key}"):
            raise CombsError(f"it sets {name}.{key}, and {meaning} is not implemented yet")
    if name not in ARCHITECTURES:
        raise CombsError(f"its architecture {name[:80]!r} is unknown. The known ones are {', '.join(ARCHITECTURES)}")
    if not metadata.value(f"{name}.attention.causal", bool, True):
        raise CombsError("only causal attention is implemented")
    return name


def interpret(metadata: Metadata, tensors: Mapping[str, StoredTensor]) -> tuple[ArchSpec, ModelInfo]:
    """What llama.cpp's own keys say."""
    model = _Model(architecture_name(metadata), metadata, tensors)
    sizes = _sizes(model)
    spec, info = resolve_config({"model_type": ARCHITECTURES[model.name].families[0], **sizes})
    context = model.size("context_length", info.context_length)
    rope = _rope(model, spec.head_dim, context)
    if rope.kind == "yarn":
        context = max(context, int(rope.factor * rope.original_length))
    spec = dataclasses.replace(spec, layers=_layers(model, rope, len(spec.layers)), **_switches(model, sizes))
    ids = special_id(metadata, "bos_token"), stop_ids(metadata), special_id(metadata, "pad_token")
    return spec, ModelInfo(info.family, *ids, min(context, MAX_LENGTH))


def corrections(given: tuple[ArchSpec, ModelInfo], exact: tuple[ArchSpec, ModelInfo]) -> str:
    """The value of CORRECTIONS that turns what the keys give into the exact static data."""
    before, after = to_plain(*given), to_plain(*exact)
    return json.dumps({name: [before[name], value] for name, value in after.items() if before[name] != value})


def describe(metadata: Metadata, tensors: Mapping[str, StoredTensor]) -> tuple[ArchSpec, ModelInfo]:
    """`interpret`, with our own corrections. A key that was edited after they were written wins over them."""
    plain = to_plain(*interpret(metadata, tensors))
    try:
        for name, (before, after) in json.loads(metadata.value(CORRECTIONS, str, "{}")).items():
            if plain[name] == before:
                plain[name] = after
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CombsError(f"its key {CORRECTIONS} is damaged, or comes from a newer combs_jax") from error
    return from_plain(plain)
