"""The architecture and keys under which llama.cpp computes what a spec describes."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np

from combs_jax.convert.builder import StoredTensor
from combs_jax.convert.config import yarn_gain
from combs_jax.convert.gguf.architectures import ARCHITECTURES, DIVISORS, LONG, SHORT, layout
from combs_jax.convert.gguf.header import Metadata, shortest
from combs_jax.convert.gguf.keys import CORRECTIONS, corrections, interpret, sliding_layers
from combs_jax.convert.gguf.vocabulary import KEYS, stop_ids
from combs_jax.errors import CombsError
from combs_jax.model.rope import fixed_frequencies, plain_frequencies
from combs_jax.params import ModelInfo, weight_table
from combs_jax.spec import ArchSpec, Rope


class Description(NamedTuple):
    """All of a file but its weights."""

    architecture: str
    keys: Metadata
    rope_tensors: dict[str, np.ndarray]


def _rope_keys(rope: Rope) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keys, and tensors."""
    keys: dict[str, Any] = {"rope.freq_base": float(rope.theta), "rope.dimension_count": rope.dims}
    if rope.kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": float(rope.factor)}
    if rope.kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope.original_length
    if (gain := rope.attention_factor / (yarn_gain(rope.factor, {}) if rope.kind == "yarn" else 1)) != 1:
        keys["rope.scaling.attn_factor"] = gain
    if rope.kind == "llama3":
        return keys, {DIVISORS: plain_frequencies(rope) / fixed_frequencies(rope)}
    tensors = {"divided": {DIVISORS: rope.divisors}, "longrope": {SHORT: rope.divisors, LONG: rope.long_divisors}}
    return keys, tensors.get(rope.kind, {})


def _window_keys(name: str, spec: ArchSpec) -> dict[str, Any]:
    sliding = next((layer for layer in spec.layers if layer.window), None)
    keys: dict[str, Any] = {"attention.sliding_window": sliding.window if sliding else 0}
    if not (usual := ARCHITECTURES[name].period):
        return keys if name == "phi3" else {}
    count, slides = len(spec.layers), [layer.window is not None for layer in spec.layers]
    period = next((one for one in (usual, *range(count + 1)) if sliding_layers(one, count) == slides), usual)
    keys = (keys if sliding else {}) | ({"attention.sliding_window_pattern": period} if period != usual else {})
    return keys | ({"rope.freq_base_swa": float(sliding.rope.theta)} if sliding and sliding.rope else {})


def _model_keys(name: str, spec: ArchSpec, context: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    keys = {
        "vocab_size": spec.vocab_size,
        "context_length": context,
        "embedding_length": spec.hidden_size,
        "block_count": len(spec.layers),
        "feed_forward_length": spec.intermediate_size,
        "attention.head_count": spec.num_heads,
        "attention.head_count_kv": spec.num_kv_heads,
        "attention.key_length": spec.head_dim,
        "attention.value_length": spec.head_dim,
        "attention.layer_norm_rms_epsilon": float(spec.norm_eps),
        **_window_keys(name, spec),
    }
    scales = {"attn_logit_softcapping": spec.attn_softcap, "final_logit_softcapping": spec.logit_softcap}
    if name == "granite":
        scales = {"attention.scale": spec.score_scale, "embedding_scale": spec.embed_scale}
        scales |= {"residual_scale": spec.residual_scale, "logit_scale": 1 / spec.logit_scale}
    keys |= {key: float(value) for key, value in scales.items() if value}
    global_first = sorted(spec.layers, key=lambda layer: layer.window is not None)
    rope_keys, tensors = _rope_keys(next((one.rope for one in global_first if one.rope), Rope(1e4, spec.head_dim)))
    if name == "gemma3" and global_first[0].window:  # these would apply to no layer
        rope_keys, tensors = {}, {}
    stored = {key: shortest(value) if isinstance(value, float) else value for key, value in (keys | rope_keys).items()}
    return (
        {"general.architecture": name} | {f"{name}.{key}": value for key, value in stored.items()},
        {key: np.asarray(values, np.float32) for key, values in tensors.items()},
    )


def _read_back(description: Description, spec: ArchSpec) -> tuple[ArchSpec, ModelInfo]:
    table, tensors = weight_table(spec), layout(spec, ARCHITECTURES[description.architecture])
    stored = {name: StoredTensor(table[paths[0]].shape, lambda: None) for name, paths in tensors.items()}
    stored |= {name: StoredTensor(values.shape, values.copy) for name, values in description.rope_tensors.items()}
    return interpret(description.keys, stored)


def _numbers(rope: Rope | None) -> list[float]:
    """All that a rotation computes with, up to the length at which dynamic scaling starts."""
    if rope is None:
        return []
    long = [rope.original_length, *rope.long_divisors] if rope.kind == "longrope" else []
    return [rope.attention_factor, *fixed_frequencies(rope), *long]


def _alike(a: Any, b: Any) -> bool:
    if isinstance(a, float | list) and isinstance(b, float | int | list):
        return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-6, atol=0)
    return a == b


def _obstacles(description: Description, spec: ArchSpec) -> list[str]:
    """The fields that llama.cpp would refuse, or get wrong from the first token on."""
    architecture = ARCHITECTURES[description.architecture]
    loadable = {
        "biases": set(spec.biases) <= set(architecture.biases),
        "head": spec.head in architecture.heads,
        "head_dim": architecture.any_head_dim or spec.head_dim * spec.num_heads == spec.hidden_size,
        "RoPE": set(description.rope_tensors) <= set(architecture.rope_tensors),
    }
    try:
        theirs = _read_back(description, spec)[0]
    except CombsError as error:
        return [f"keys ({error})"]
    plain = {field.name for field in dataclasses.fields(spec)} - {"layers", "attn_scale"} | {"score_scale"}
    same = {name: _alike(getattr(spec, name), getattr(theirs, name)) for name in plain}
    pairs = set(zip(spec.layers, theirs.layers, strict=True))
    same["RoPE"] = all(_alike(_numbers(ours.rope), _numbers(other.rope)) for ours, other in pairs)
    return sorted({name for checks in (loadable, same) for name, passed in checks.items() if not passed})


def _reach(description: Description, spec: ArchSpec) -> int | None:
    """The length beyond which llama.cpp departs from the model, for want of its windows or dynamic RoPE."""
    obeyed = ARCHITECTURES[description.architecture].period
    limits = [layer.rope.original_length for layer in spec.layers if layer.rope and layer.rope.kind == "dynamic"]
    for ours, theirs in zip(spec.layers, _read_back(description, spec)[0].layers, strict=True):
        if len(windows := {ours.window, theirs.window if obeyed else None}) > 1:
            limits += [window for window in windows if window]
    return min(limits, default=None)


def _token_keys(info: ModelInfo, tokenizer_keys: dict[str, Any]) -> dict[str, Any]:
    ids = {KEYS.BOS_ID: info.bos_id, KEYS.EOS_ID: next(iter(info.eos_ids), None), KEYS.PAD_ID: info.pad_id}
    keys = {KEYS.MODEL: "none"} | {key: token for key, token in ids.items() if token is not None and token >= 0}
    keys |= tokenizer_keys
    known = stop_ids(Metadata(keys))
    others = [token for token in info.eos_ids if token >= 0 and token not in known]
    return keys | dict(zip((KEYS.EOT_ID, KEYS.EOM_ID), others, strict=False))


def describe(spec: ArchSpec, info: ModelInfo, tokenizer_keys: dict[str, Any]) -> Description:
    """Takes the family's own architecture if that computes the same, else any that does, else refuses."""
    if spec.head == "absent":
        raise CombsError("GGUF cannot hold a model without a head; to tie it, use load(..., tie_embeddings=True)")
    refusals = {}
    for name in sorted(ARCHITECTURES, key=lambda name: info.family not in ARCHITECTURES[name].families):
        keys, tensors = _model_keys(name, spec, info.context_length)
        description = Description(name, Metadata(keys), tensors)
        if not (obstacles := _obstacles(description, spec)):
            break
        refusals[name] = obstacles
    else:
        nearest = min(refusals, key=lambda name: (info.family not in ARCHITECTURES[name].families, len(refusals[name])))
        raise CombsError(
            f"no architecture of llama.cpp computes this model: {nearest} differs in its "
            f"{', '.join(refusals[nearest])}. Save it in another format"
        )
    if (reach := _reach(description, spec)) and reach < info.context_length:
        description.keys[f"{name}.context_length"] = reach
        warnings.warn(
            f"llama.cpp lacks this model's sliding window or dynamic RoPE, so the file gives it a context of "
            f"{reach:,} tokens, within which it is exact. combs_jax loads the file with all {info.context_length:,}",
            stacklevel=5,
        )
    if boundary := spec.longrope_boundary:
        warnings.warn(
            f"llama.cpp picks this model's RoPE factors by the size of its context, not of the text: give it "
            f"-c {boundary} for texts up to that length. combs_jax is not affected",
            stacklevel=5,
        )
    description.keys.update(_token_keys(info, tokenizer_keys))
    description.keys[CORRECTIONS] = corrections(_read_back(description, spec), (spec, info))
    return description
