import functools

import jax.numpy as jnp
import numpy as np
import pytest

from combs_jax.kernels import softmax
from combs_jax.kernels.dispatch import has_kernels
from combs_jax.kernels.hopper import head_summary

LARGE = pytest.mark.skipif(not has_kernels(), reason="too large to interpret")


@pytest.mark.parametrize(
    ("rows", "width", "vocab"),
    [
        (256, 128, 512),
        (256, 64, 600),
        pytest.param(1024, 896, 151_936, marks=LARGE),
        pytest.param(512, 2048, 32_000, marks=LARGE),
    ],
)
def test_against_float64(interpret, monkeypatch, rows, width, vocab):
    monkeypatch.setattr(head_summary, "head_summary", functools.partial(head_summary.head_summary, interpret=interpret))
    monkeypatch.setattr(softmax, "has_kernels", lambda: True)
    monkeypatch.setattr(softmax, "with_twin", lambda kernel, _: kernel)
    rng = np.random.default_rng(vocab)
    x, w = rng.normal(size=(rows, width)), rng.normal(size=(vocab, width)) * 3 * width**-0.5
    w[[9, 300]], x[0] = w[5], w[5] * 10  # a tie, within a tile and between two
    x[1], x[2], x[3] = w[-1] * 10, w[-200] * 10, np.nan
    x, w = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
    logits = np.float64(x) @ np.float64(w).T
    best, shifted = logits.argmax(1), logits - logits.max(1, keepdims=True)
    at, targets = np.r_[0, 0, :rows, :rows, 4, 4], np.r_[9, 300, best, rng.integers(0, vocab, rows), -1, vocab]

    logprobs, greedy = softmax.pick_from_product(*map(jnp.asarray, (x, w, at, targets)))
    want = shifted[at[:-2], targets[:-2]] - np.log(np.exp(shifted).sum(1))[at[:-2]]
    np.testing.assert_allclose(logprobs, np.r_[want, np.nan, np.nan], atol=1e-3)
    assert np.nanmax(logprobs) <= 0
    np.testing.assert_array_equal(greedy[at != 3], (best[at] == targets)[at != 3])
