"""References that run each sequence alone through `forward`, and a tokenizer that fits the tiny models."""

import functools
import json
import string

import numpy as np
import safetensors.numpy
import tokenizers

import combs_jax as cj
from combs_jax.params import ModelInfo
from tests.support import log_softmax, tiny_params

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}[assistant]{% endif %}"


def tiny_model(seed=0):
    """One full and one sliding layer, with both softcaps. The tests share its programs."""
    info = ModelInfo(bos_id=1, eos_ids=(2,), context_length=2048)
    return tiny_params(seed=seed, info=info, attn_softcap=5.0, logit_softcap=8.0)


@functools.cache
def tiny_tokenizer(frame="<s> $A"):
    """A token for each character, and one for "th" and for " a"."""
    pieces = ["<unk>", "<s>", "</s>", *string.ascii_letters, *string.digits, *" \n.,:?[]", "th", " a"]
    model = tokenizers.models.BPE(
        {piece: index for index, piece in enumerate(pieces)}, [("t", "h"), (" ", "a")], unk_token="<unk>"
    )
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(pieces[:3])
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=[("<s>", 1), ("</s>", 2)])
    return cj.Tokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>"}, {"default": TEMPLATE})


def write_checkpoint(folder, seed=0):
    """A tiny Llama and its tokenizer, as files."""
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    config = {"model_type": "llama", "max_position_embeddings": 128, "bos_token_id": 1, "eos_token_id": 2}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | sizes | heads))
    safetensors.numpy.save_file(cj.to_tensors(tiny_params((None,), seed=seed)), folder / "model.safetensors")
    tiny_tokenizer().backend.save(str(folder / "tokenizer.json"))
    settings = tiny_tokenizer().special_tokens | {"chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def alone(function, params, ids):
    """`forward` or `hidden_states` of one sequence, at one of two padded lengths."""
    tokens = np.zeros((1, 128 if len(ids) <= 128 else 1536), np.int32)
    tokens[0, : len(ids)] = ids
    return np.asarray(function(params, tokens, mask=np.arange(tokens.size)[None] < len(ids))[0])[0, : len(ids)]


def expected(params, context, continuation):
    """The continuation's token log-probabilities, and whether it is greedy."""
    logprobs = log_softmax(alone(cj.forward, params, [*context, *continuation[:-1]]))[len(context) - 1 :]
    return logprobs[np.arange(len(continuation)), continuation], list(logprobs.argmax(-1)) == list(continuation)


def few_shot_pairs(seed=0, block=70, questions=30):
    """Two blocks, then questions, then choices, with repeats and prefixes of one another, shuffled."""
    rng, pairs = np.random.default_rng(seed), []

    def draw(least, most, vocab=97):
        return rng.integers(0, vocab, rng.integers(least, most + 1)).tolist()

    blocks = [draw(block, block), draw(5, 5)]
    for _ in range(questions):
        context = blocks[rng.integers(2)] + draw(0, 30)
        pairs += [(context, draw(1, 12, vocab=3)) for _ in range(4)]
    return [pairs[index] for index in rng.permutation(len(pairs))] + pairs[:2]
