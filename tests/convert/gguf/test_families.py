"""llama.cpp judges the files that we write, and makes the files that we read."""

import math
import re
import warnings

import numpy as np
import pytest

import combs_jax as cj
from combs_jax.convert.gguf.keys import CORRECTIONS
from combs_jax.convert.gguf.reader import read_plan
from combs_jax.convert.loading import open_source
from combs_jax.quant.mixes import MIXES
from combs_jax.quantization import matrix_kinds
from combs_jax.weights import nbytes
from tests.convert.gguf.support import TEXT, VOCAB, contents, llama, llama_logits, tiny_tokenizer
from tests.support import assert_close, from_hf, hf_logits, log_softmax, tiny_hf, tiny_params

SIZES = {"vocab_size": VOCAB, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 8}
ORIGINAL = {"original_max_position_embeddings": 16}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, **settings}}


def longrope(original):
    factors = {"short_factor": np.linspace(1, 2, 12).tolist(), "long_factor": np.linspace(2, 9, 12).tolist()}
    return {"original_max_position_embeddings": original, **rope("longrope", partial_rotary_factor=0.75, **factors)}


FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True}
    | rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "mistral": {"sliding_window": None, "head_dim": 64, "num_hidden_layers": 1},
    "qwen2": rope("yarn", factor=32.0, **ORIGINAL),
    "qwen3": {"tie_word_embeddings": True, "head_dim": 64, "num_hidden_layers": 1},
    "gemma": {"num_hidden_layers": 1},
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
        },
    },
    "phi3": longrope(16) | {"num_hidden_layers": 1},
    "smollm3": {"num_hidden_layers": 4},
    "olmo2": {"num_hidden_layers": 1},
    "granite": {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.6}
    | {"logits_scaling": 5.0, "num_hidden_layers": 1},
}
NARROW = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
LARGE_GEMMA = GEMMA | NARROW | {"head_dim": 16}  # its scores are scaled by hidden / heads, which is 32
VARIANTS = {
    "gemma3's usual pattern": ("gemma3_text", GEMMA | NARROW | {"num_hidden_layers": 7}),
    "gemma2 27B": ("gemma2", LARGE_GEMMA | {"num_hidden_layers": 46}),
    "gemma3 27B": ("gemma3_text", LARGE_GEMMA | {"num_hidden_layers": 62}),
    "gemma2 2B": ("gemma2", LARGE_GEMMA | {"num_hidden_layers": 26, "query_pre_attn_scalar": 16}),
    "short longrope": ("phi3", longrope(256)),
    "yarn with its own gain": ("llama", rope("yarn", factor=32.0, attention_factor=1.1, **ORIGINAL)),
    "gemma3 with yarn": (
        "gemma3_text",
        FAMILIES["gemma3_text"]
        | {"rope_parameters": None, "rope_scaling": {"rope_type": "yarn", "factor": 32.0, **ORIGINAL}},
    ),
    "gemma2 with linear scaling": ("gemma2", GEMMA | rope("linear", factor=4.0)),
    "granite with llama3 scaling": ("granite", FAMILIES["llama"]),
    "qwen2 with wide heads, as llama": ("qwen2", {"head_dim": 64}),
}


def written(model, path):
    """Saves a transformers model, and checks that llama.cpp gives its logits."""
    params = from_hf(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "llama.cpp picks")
        cj.save(params, path, format="gguf", tokenizer=tiny_tokenizer())
    ids, logits = llama_logits(path)
    assert ids.tolist() == tiny_tokenizer().encode(TEXT)
    # llama.cpp looks GELU up in a float16 table.
    assert_close(logits, hf_logits(model, ids[None])[0, -1], 1e-4 if params.spec.activation == "silu" else 3e-3)
    return params, ids[None]


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_runs_our_file_and_we_run_its_quantized_parts(family, tmp_path):
    model = tiny_hf(family, **SIZES | FAMILIES[family])
    params, ids = written(model, tmp_path / "f32.gguf")
    again = cj.load(tmp_path / "f32.gguf", dtype="float32")
    assert (again.spec, again.info) == (params.spec, params.info)
    for path, weight in params.named().items():  # Gemma's 1 + w rounds
        np.testing.assert_allclose(again.named()[path], weight, rtol=0, atol=2e-7 * params.spec.norm_offset)

    foreign = ["--override-kv", f"{CORRECTIONS}=str:{{}}"]  # leaves us with llama.cpp's keys alone
    llama("quantize", *foreign, tmp_path / "f32.gguf", whole := tmp_path / "whole.gguf", "Q4_K_M", 1)
    llama("gguf-split", "--split-max-tensors", 5, whole, tmp_path / "part")
    assert contents(whole)[0][CORRECTIONS] == "{}"
    packed = cj.load(min(tmp_path.glob("part-*")), dtype="float32", packed=True)
    assert {"q4_k", "q6_k"} <= {getattr(weight, "kind", None) for weight in packed.named().values()}
    assert isinstance(packed.embed, cj.Packed) and packed.spec.head == params.spec.head
    assert nbytes(packed) < 1.15 * whole.stat().st_size

    logits = cj.forward(packed, ids)[0]
    assert_close(logits[0, -1], llama_logits(whole)[1], 0.08)  # llama.cpp rounds activations to eight bits
    originals, rounded = model.state_dict(), cj.to_tensors(cj.load(whole, dtype="float32", packed=False))
    for name, values in rounded.items():
        assert_close(values, originals[name], 0.1)
        originals[name].copy_(originals[name].new_tensor(values))
    assert_close(logits, hf_logits(model, ids))


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_runs_variants(variant, tmp_path):
    family, config = VARIANTS[variant]
    written(tiny_hf(family, **SIZES | config), tmp_path / "f32.gguf")


@pytest.mark.parametrize(("hidden", "mlp"), [(256, 32), (32, 256)])
def test_our_mixes_are_those_of_llama_quantize(hidden, mlp, tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": hidden, "intermediate_size": mlp, "num_heads": 2, "head_dim": 16}
    params = tiny_params((None,) * 16, **sizes)
    cj.save(params, tmp_path / "f32.gguf", format="gguf")
    for mix in MIXES:
        llama("quantize", tmp_path / "f32.gguf", tmp_path / "mix.gguf", mix.upper(), 1)
        stored = read_plan(open_source(tmp_path / "mix.gguf")).weights
        assert matrix_kinds(params.spec, mix) == {path: one.kind for path, one in stored.items() if one.kind}, mix


def test_smollm2_chats_and_has_llama_cpps_perplexity(smollm2, shared, tmp_path):
    original = cj.load_tokenizer(smollm2)
    cj.save(cj.load(smollm2), tmp_path / "bf16.gguf", format="gguf", tokenizer=original)
    llama("quantize", tmp_path / "bf16.gguf", path := tmp_path / "q4.gguf", "Q4_0", 1)
    params, tokenizer = cj.load(path, dtype="float32"), cj.load_tokenizer(path)
    text, width = (shared / "data/eval/wikitext2-test.txt").read_text("utf-8")[:2000], 128
    (tmp_path / "text").write_text(text, "utf-8")
    report = llama("perplexity", "-m", path, "-f", tmp_path / "text", "-c", width, "-b", width, "--chunks", 1, "-t", 1)
    ids = tokenizer.encode(text)
    assert ids == original.encode(text)
    scores = log_softmax(cj.forward(params, [ids[:width]])[0][0])
    ours = math.exp(-np.mean([scores[at, ids[at + 1]] for at in range(width // 2, width - 1)]))
    assert ours == pytest.approx(float(re.search(r"PPL = ([\d.]+)", report)[1]), rel=0.01)

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt, answer = tokenizer.chat(messages), tokenizer.encode("The capital of France is Paris.<|im_end|>")
    assert prompt == original.chat(messages) and answer[-1] in params.info.eos_ids
    best = np.argmax(cj.forward(params, [(prompt + answer + [0] * width)[:width]])[0][0], axis=-1)
    assert best[len(prompt) - 1 :][: len(answer)].tolist() == answer
