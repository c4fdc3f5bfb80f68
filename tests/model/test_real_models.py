"""Real weights against live transformers. `pytest -s` prints the figures."""

import os

import numpy as np
import pytest

import combs_jax as cj
from tests.support import hf_logits, kl_divergence, relative_error

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

QUESTION = [{"role": "user", "content": "Why is the sky blue? Explain it in detail."}]


@pytest.fixture
def checkpoint(request):
    """SmolLM2, or without a network the folder that benchmarks/make_slice.py cut from it."""
    return os.environ.get("COMBS_JAX_TEST_SLICE") or request.getfixturevalue("smollm2")


def test_smollm2(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    params, prompt = cj.load(checkpoint, dtype="float32"), cj.load_tokenizer(checkpoint).chat(QUESTION)
    model.generation_config.eos_token_id = None
    ids = torch.tensor([prompt])
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=64, do_sample=False).numpy()
    want = hf_logits(model, tokens)

    logits, cache = cj.forward(params, [prompt], cj.init_cache(params, 1, len(prompt) + 64))
    rows, greedy = list(np.asarray(logits[0])), []
    for _ in range(64):
        greedy.append(int(rows[-1].argmax()))
        logits, cache = cj.decode(params, greedy[-1:], cache, donate=True)
        rows.append(np.asarray(logits)[0])
    assert greedy == tokens[0, len(prompt) :].tolist()
    error = relative_error([rows], want)

    narrow = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    ours = kl_divergence(want, cj.forward(cj.load(checkpoint), tokens)[0])
    theirs = kl_divergence(want, hf_logits(narrow, tokens))
    print(f"\n{tokens.size} tokens: float32 error {error:.1e}; bfloat16 KL {ours:.1e}, transformers' own {theirs:.1e}")
    assert error < 1e-4
    assert ours <= 1.5 * theirs


@pytest.mark.usefixtures("smollm2")  # skips without the hub
def test_smolvlms_text_stack_from_tokens_and_from_image_features():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    params, tok = cj.load(name, dtype="float32"), cj.load_tokenizer(name)
    tokens = np.array([tok.chat([{"role": "user", "content": "<image>" * 16 + "What does this picture show?"}])])
    from_tokens = relative_error(cj.forward(params, tokens)[0], hf_logits(model, tokens))

    pixels = torch.rand((1, 1, 3, 256, 256), generator=torch.Generator().manual_seed(0)) * 2 - 1
    features = []
    model.model.connector.register_forward_hook(lambda module, inputs, output: features.append(output[0].numpy()))
    with torch.no_grad():
        want = model(torch.tensor(tokens), pixel_values=pixels)
    embeds = np.array(cj.embed(params, tokens))
    embeds[tokens == model.config.image_token_id] = features[0]
    from_embeds = relative_error(cj.forward(params, None, embeds=embeds)[0], want.logits.numpy())
    print(f"\n{tokens.size} tokens: float32 error {from_tokens:.1e} from tokens, {from_embeds:.1e} from embeds")
    assert max(from_tokens, from_embeds) < 1e-4
    assert params.info.eos_ids == (tok.eos_id,)
