"""What the benchmarks share: models, clocks and checks. Import it before JAX starts."""

import atexit
import dataclasses
import functools
import gc
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the device
os.environ.setdefault("HF_DATASETS_OFFLINE", "1")
os.environ.setdefault("TQDM_DISABLE", "1")

import jax
import numpy as np

import combs_jax as cj
from combs_jax.convert.loading import describe
from combs_jax.convert.names import layout
from combs_jax.quantization import random_quantized

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
}
SHAPES = {  # of Llama-3.1-8B and Llama-3.2-1B
    "8B": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1B": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
}
MODEL_HELP = "a hub id or a folder; or, for random weights, a config file, 8B or 1B"
report = functools.partial(print, flush=True)


def scratch_folder():
    """A folder that lasts as long as the process."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return folder.name


def source(name):
    """A model as `load_spec` takes it: one of SHAPES becomes a temporary config file."""
    if name not in SHAPES:
        return name
    (path := Path(scratch_folder(), f"{name}.json")).write_text(json.dumps(SHAPES[name]))
    return str(path)


def timed(function, *args, **options):
    start = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - start, result


def medians(functions, repeats):
    """The seconds of each function, from interleaved runs."""
    rounds = [[timed(function)[0] for function in functions] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def load_params(model, dtype="bfloat16", mix=None):
    if not Path(model).is_file():
        return cj.load(model, dtype=dtype)
    (spec, info), key = describe(model), jax.random.key(0)
    params = random_quantized(spec, key, mix, dtype) if mix else cj.init_params(spec, key, dtype=dtype)
    return jax.block_until_ready(dataclasses.replace(params, info=info))


def load_peer(model, dtype="bfloat16", params=None):
    """The model in transformers. For a config file, it has the weights of `params` if they are given."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, dtype)
    if not Path(model).is_file():
        return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device).eval()
    config = transformers.AutoConfig.for_model(**json.loads(Path(model).read_text("utf-8")))
    with torch.device(device):
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    if params is not None:
        ours, theirs = params.named(), peer.state_dict()
        for name, paths in layout(params.spec, params.info.family).items():
            theirs[name].copy_(torch.cat([torch.from_dlpack(ours[path]) for path in paths]))
    return peer


def release_torch_memory():
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def report_peak():
    if stats := jax.local_devices()[0].memory_stats():
        report(f"peak memory {stats['peak_bytes_in_use'] / 1e9:.1f} GB")


def token_verdict(params, prompt, tokens):
    """Checks greedy tokens against one uncached pass. Rounding may choose between nearly equal logits."""
    ids = np.zeros((1, max(1024, len(prompt))), np.int32)  # mostly one length, and so one program
    count = min(len(tokens), ids.size + 1 - len(prompt))
    ids[0, : len(prompt) + count - 1] = [*prompt, *tokens[: count - 1]]
    logits = np.asarray(cj.forward(params, ids)[0][0, len(prompt) - 1 :][:count])
    gap = ((logits.max(1) - logits[np.arange(count), tokens[:count]]) / logits.std(1)).max()
    return f"at most {gap:.3f} deviations below the uncached best ({'ok' if gap < 0.25 else 'WRONG'})"


def logprob_verdict(ours, theirs, dtype):
    difference = np.max(np.abs(np.array(ours) - theirs) / np.abs(theirs))
    limit = 1e-3 if dtype == "float32" else 0.1  # in bfloat16, transformers rounds its log-probabilities too
    return f"largest relative difference {difference:.1e} ({'ok' if difference < limit else 'WRONG'})"
