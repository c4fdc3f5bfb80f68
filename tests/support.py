"""Tiny models and comparisons that the tests share."""

import functools

import jax
import numpy as np
import pytest

import combs_jax as cj
from combs_jax.params import ModelInfo, Params, weight_table


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def assert_close(got, want, tolerance=1e-4):
    error = relative_error(got, want)
    assert error < tolerance, f"relative error {error:.2e}"


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def kl_divergence(reference, other):
    """The mean over positions, from logits."""
    p, q = log_softmax(reference), log_softmax(other)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def random_tokens(shape, vocab=97, seed=0):
    return np.random.default_rng(seed).integers(0, vocab, shape).astype(np.int32)


@functools.cache
def tiny_params(windows=(None, 8), dtype="float32", seed=0, rope=None, info=None, **switches):
    """A random model that needs no torch, with a layer for each of `windows`."""
    sizes = {
        "vocab_size": 97,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 6,
        "num_kv_heads": 2,
        "head_dim": 8,
    }
    fields = sizes | switches
    layers = tuple(cj.LayerSpec(rope or cj.Rope(1e4, fields["head_dim"]), window) for window in windows)
    spec, rng = cj.ArchSpec(layers=layers, **fields), np.random.default_rng(seed)
    weights = {}
    for path, (shape, _) in weight_table(spec).items():  # drawn on the host, which compiles nothing
        noise = rng.normal(size=shape)
        values = noise * 2 * shape[1] ** -0.5 if len(shape) == 2 else path.endswith("norm") + 0.2 * noise
        weights[path] = jax.device_put(values.astype(jax.numpy.dtype(dtype)))
    return Params.from_named(spec, info or ModelInfo(), weights)


def tiny_hf(model_type="llama", seed=0, **config):
    """A float32 transformers model with every weight perturbed. Skips the test without torch."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 97,
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    settings = transformers.AutoConfig.for_model(model_type, **sizes | config)
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager").float().eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(noise * 1.5 * weight.shape[1] ** -0.5 if weight.ndim == 2 else weight + 0.3 * noise)
    return model


def from_hf(model, **options):
    return cj.from_tensors(model.config.to_dict(), model.state_dict(), **options)


def hf_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens)).long()).logits.float().numpy()


class Compiles:
    """A context that lists the names of the programs compiled in it."""

    def __enter__(self):
        self.names = []
        jax.monitoring.register_event_duration_secs_listener(self._record)
        return self.names

    def _record(self, event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            self.names.append(details.get("fun_name", ""))

    def __exit__(self, *error):
        jax.monitoring.unregister_event_duration_listener(self._record)
