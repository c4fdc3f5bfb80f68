"""Each family and switch against transformers. The shapes repeat, so that a model compiles three programs."""

import copy
import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import pytest

import combs_jax as cj
from tests.support import assert_close, from_hf, hf_logits, random_tokens, relative_error, tiny_hf

TOKENS = random_tokens((2, 100))  # a window of 8 gets a ring of 64 slots
CHUNKS = (20, 30, 25, 25)
FULL, SLIDING = "full_attention", "sliding_attention"

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older releases have no other name


def rope(kind="default", theta=1e4, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def gemma3_rope(local=100.0, factor=8.0):
    scaled = rope("linear", 1e4, factor=factor)["rope_parameters"]
    return {"rope_parameters": {FULL: scaled, SLIDING: rope(theta=local)["rope_parameters"]}}


def longrope(**changes):
    factors = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0], "partial_rotary_factor": 0.75}
    return rope("longrope", 100.0, **factors | changes)


def yarn(**changes):
    return rope("yarn", 100.0, **{"factor": 4.0, "original_max_position_embeddings": 128} | changes)


LLAMA3 = rope(
    "llama3", 5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=256
)
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
GEMMA2 = {"sliding_window": 8, "query_pre_attn_scalar": 5, "attn_logit_softcapping": 2.0}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 4.0}

MODELS = {
    "llama": ("llama", {**LLAMA3, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "llama-dynamic": ("llama", {**rope("dynamic", factor=4.0), "max_position_embeddings": 40, "hidden_act": "relu"}),
    "mistral": ("mistral", {"sliding_window": 8, "head_dim": 16, "hidden_act": "gelu"}),
    "qwen2": ("qwen2", {**QWEN_WINDOW, **yarn(), "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {**QWEN_WINDOW, **yarn(truncate=False, beta_fast=8, mscale=2.0, mscale_all_dim=0.5)}),
    "gemma": ("gemma", {"num_key_value_heads": 1}),
    "gemma2": ("gemma2", {**GEMMA2, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", {**GEMMA2, **gemma3_rope(), "layer_types": [SLIDING, FULL]}),
    "phi3": ("phi3", {**longrope(), "original_max_position_embeddings": 16, "sliding_window": 24}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8}),
    "olmo2": ("olmo2", {"num_key_value_heads": 6}),
    "granite": ("granite", GRANITE),
}

# A switch is turned off in transformers' config where it has a key for it, which compiles nothing, else in our spec.
OFF_IN_CONFIG = {
    "llama": [rope(theta=5e5), {"attention_bias": False}, {"mlp_bias": False}, {"rms_norm_eps": 1e-6}],
    "llama-dynamic": [rope(), {"hidden_act": "silu"}],
    "mistral": [{"sliding_window": None}, {"sliding_window": 9}, {"hidden_act": "gelu_pytorch_tanh"}],
    "qwen2": [
        {"use_sliding_window": False},
        {"max_window_layers": 0},
        yarn(attention_factor=1.0),
        yarn(truncate=False),
    ],
    "qwen3": [yarn(truncate=False, beta_fast=8), yarn(truncate=False, mscale=2.0, mscale_all_dim=0.5)],
    "gemma": [{"hidden_act": "silu"}],
    "gemma2": [
        {"attn_logit_softcapping": None},
        {"final_logit_softcapping": None},
        {"query_pre_attn_scalar": 8},
        {"layer_types": [FULL, SLIDING]},
    ],
    "gemma3": [gemma3_rope(local=1e4), gemma3_rope(factor=1.0), {"sliding_window": 512}],
    "phi3": [longrope(attention_factor=1.0), longrope(long_factor=[1.0, 1.5, 2.0]), {"sliding_window": None}],
    "smollm3": [{"no_rope_layers": [1, 1], "layer_types": [FULL, SLIDING]}, {"use_sliding_window": False}],
    "granite": [{key: 1.0} for key in GRANITE],
}
OFF_IN_SPEC = {
    "qwen3": [{"qk_norm": None}],
    "gemma": [{"norm_offset": 0.0}, {"embed_scale": 1.0}],
    "gemma2": [{"post_norms": False}],
    "olmo2": [{"qk_norm": None}],
}


@functools.cache
def build(name):
    model_type, config = MODELS[name]
    model = tiny_hf(model_type, **copy.deepcopy(config))
    return model, from_hf(model)


def reference(model, tokens, chunks=None):
    """transformers' logits, from a copy: dynamic RoPE remembers the longest input that a model has seen."""
    import torch

    model, cache, parts = copy.deepcopy(model), None, []
    with torch.no_grad():
        for part in torch.tensor(tokens).long().split(chunks or tokens.shape[1], dim=1):
            output = model(part, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            parts.append(output.logits.float().numpy())
    return np.concatenate(parts, axis=1)


def through_cache(params, tokens, chunks, mask=None):
    cache, parts, ends = cj.init_cache(params, *tokens.shape), [], np.cumsum(chunks)
    for first, end in zip(ends - chunks, ends, strict=True):
        logits, cache = cj.forward(
            params, tokens[:, first:end], cache, mask=None if mask is None else mask[:, first:end]
        )
        parts.append(np.asarray(logits))
    return np.concatenate(parts, axis=1)


def assert_each_position_close(got, want, tolerance=1e-4):
    errors = np.linalg.norm(np.asarray(got) - want, axis=-1) / np.linalg.norm(want, axis=-1)
    assert errors.max() < tolerance, f"relative error {errors.max():.2e} at {np.argwhere(errors == errors.max())[0]}"


@pytest.mark.parametrize("name", MODELS)
def test_float32_logits_match_transformers(name):
    model, params = build(name)
    follows_length = any(layer.rope and layer.rope.follows_length for layer in params.spec.layers)
    want = reference(model, TOKENS)
    assert_each_position_close(cj.forward(params, TOKENS)[0], want)

    one_by_one = (20, *[1] * 80) if params.spec.longrope_boundary else (1,) * 100
    for chunks in (CHUNKS, one_by_one):
        chunked = reference(model, TOKENS, chunks) if follows_length else want
        assert_each_position_close(through_cache(params, TOKENS, chunks), chunked)

    mask = np.arange(100)[None] >= np.array([[0], [27]])  # the second row's first chunk is all padding
    alone = TOKENS[1:, 27:]
    padded = np.asarray(cj.forward(params, TOKENS, mask=mask)[0])
    assert_each_position_close(padded[:1], want[:1])
    assert_each_position_close(padded[1:, 27:], reference(model, alone))
    chunks = (*CHUNKS[:3], *[1] * 25)
    padded = through_cache(params, TOKENS, chunks, mask)
    assert np.isfinite(padded).all()
    assert_each_position_close(padded[1:, 27:], reference(model, alone, (23, *chunks[2:]) if follows_length else None))


@pytest.mark.parametrize("name", MODELS)
def test_turning_a_switch_off_breaks_the_match(name):
    (model, params), (model_type, config) = build(name), MODELS[name]
    ours, theirs = cj.forward(params, TOKENS)[0], reference(model, TOKENS)
    for change in OFF_IN_CONFIG.get(name, []):
        other = tiny_hf(model_type, **copy.deepcopy(config | change))
        other.load_state_dict(model.state_dict(), strict=False)
        with pytest.raises(AssertionError, match="relative error"):
            assert_each_position_close(ours, reference(other, TOKENS))
    for change in OFF_IN_SPEC.get(name, []):
        logits, _ = cj.forward(params, TOKENS, spec=dataclasses.replace(params.spec, **change))
        assert relative_error(logits, theirs) > 1e-2, change


def test_longrope_follows_each_rows_own_length():
    model, params = build("phi3")
    mask = np.arange(100)[None] < np.array([[16], [17]])
    logits = np.asarray(cj.forward(params, TOKENS, mask=mask)[0])
    for row, length in enumerate((16, 17)):
        assert_close(logits[row, :length], hf_logits(model, TOKENS[row : row + 1, :length])[0])
    assert relative_error(logits[1, :16], hf_logits(model, TOKENS[1:, :16])[0]) > 1e-2


def test_a_chunk_longer_than_the_ring():
    model, params = build("mistral")
    tokens = random_tokens((2, 220))
    assert {store.size for store in cj.init_cache(params, 2, 220).layers} == {64}
    assert_each_position_close(through_cache(params, tokens, (70, 80, 70)), hf_logits(model, tokens))


WIDE = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
WIDE_MODELS = {
    "mistral": {"head_dim": 64, "sliding_window": 40},
    "qwen3": {"head_dim": 128, **QWEN_WINDOW, "sliding_window": 40},
    "gemma2": {"head_dim": 256, **GEMMA2, "sliding_window": 40, "query_pre_attn_scalar": 144},
}


@pytest.mark.parametrize("model_type", WIDE_MODELS)
def test_bfloat16_is_as_close_to_float32_as_transformers_own(model_type):
    """At sizes that the GPU kernels take. Dropping a window or a softcap would cost several times the bound."""
    config, tokens = WIDE | WIDE_MODELS[model_type], random_tokens((2, 256), 512)
    model = tiny_hf(model_type, **config)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    want = hf_logits(model, tokens)
    bound = 1.5 * relative_error(hf_logits(copy.deepcopy(model).bfloat16(), tokens), want)

    params = from_hf(model, dtype=jnp.bfloat16)
    assert_close(cj.forward(params, tokens)[0], want, bound)
    cached = through_cache(params, tokens, (100, 128, *[1] * 28))
    for part in (slice(0, 100), slice(100, 228), slice(228, 256)):
        assert_close(cached[:, part], want[:, part], bound)

    for change in [{"sliding_window": 512}] + [{"attn_logit_softcapping": None}] * (model_type == "gemma2"):
        other = tiny_hf(model_type, **config | change)
        other.load_state_dict(model.state_dict())
        assert relative_error(hf_logits(other, tokens)[:, 228:], want[:, 228:]) > 3 * bound
