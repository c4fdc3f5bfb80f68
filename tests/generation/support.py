"""The uncached reference, and ways to watch and constrain the scheduler."""

import functools

import numpy as np
import tokenizers
from jax.scipy.special import gammaincc

import combs_jax as cj
from combs_jax.generation import plan, programs
from tests.support import log_softmax, random_tokens

LENGTH = 384


def uncached_logits(params, prompt, tokens):
    """The logits from which each of `tokens` was chosen, from one pass over that sequence alone."""
    ids = np.zeros((1, LENGTH), np.int32)
    ids[0, : len(prompt) + len(tokens)] = [*prompt, *tokens]
    return np.asarray(cj.forward(params, ids)[0])[0, len(prompt) - 1 :][: len(tokens)]


def assert_greedy(params, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        logits = uncached_logits(params, prompt, result.tokens)
        assert result.tokens == logits.argmax(-1).tolist()
        if result.logprobs is not None:
            np.testing.assert_allclose(result.logprobs, log_softmax(logits).max(-1), atol=1e-4)


def assert_drawn_from(tokens, probabilities):
    """No impossible token, and a chi-squared test in which the rare ones are pooled."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert counts[probabilities == 0].sum() == 0
    common = expected >= 5
    counts, expected = ([*values[common], values[~common].sum()] for values in (counts, expected))
    cells = [(count - mean) ** 2 / mean for count, mean in zip(counts, expected, strict=True) if mean > 0]
    assert gammaincc(max(len(cells) - 1, 1) / 2, float(sum(cells)) / 2) > 1e-4  # the p-value


def related_prompts(seed=0, count=14):
    """Prompts that repeat, extend and branch from one another, at and around the ends of pages, and their budgets."""
    rng, stems = np.random.default_rng(seed), random_tokens((3, 200), seed=seed).tolist()
    prompts = []
    for _ in range(count):
        stem = stems[rng.integers(3)][: rng.choice([1, 2, 30, 64, 65, 66, 129, 150, 200])]
        prompts.append(stem + rng.integers(0, 97, rng.choice([0, 0, 0, 1, 40])).tolist())
    return prompts, rng.choice([1, 2, 5, 17, 70], count).tolist()


def use_pace(monkeypatch, pace=plan.ACCELERATOR, **changes):
    monkeypatch.setattr(plan, "current_pace", lambda: pace._replace(**changes))


def fix_plan(monkeypatch, pool=7, rings=False):
    """One set of shapes for many workloads, which then share their programs."""
    shapes = plan.Plan(lanes=3, rows=5, max_len=320, pool=pool, rings=rings, piece=64, pieces=3)
    monkeypatch.setattr(plan, "make_plan", lambda *_: shapes)


def watch(monkeypatch, name):
    """The list of the arguments of each call of a program."""
    calls, program = [], getattr(programs, name)
    monkeypatch.setattr(programs, name, lambda *args: calls.append(args) or program(*args))
    return calls


def prefilled(calls):
    return sum(int(span.count.sum()) for _, _, _, span, _ in calls)


@functools.cache
def byte_tokenizer(fallback=False):
    """A token for each byte, as in GPT-2 or, with `fallback`, as in Llama 2, which also has "▁a" and "▁"."""
    if fallback:
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁a", "▁", "a"]
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
        )
        backend.normalizer, steps = tokenizers.normalizers.Replace(" ", "▁"), tokenizers.decoders
        backend.decoder = steps.Sequence(
            [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
        )
        return cj.Tokenizer(backend)
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return cj.Tokenizer(backend)


@functools.cache
def letter_tokenizer():
    """A token for each printable ASCII character, for the tiny models' 97."""
    pieces = ["<s>", "\n", *map(chr, range(32, 127))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    backend.add_special_tokens(["<s>"])
    backend.decoder = tokenizers.decoders.Fuse()
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}[assistant]"
    return cj.Tokenizer(backend, {"bos_token": "<s>"}, {"default": template})
