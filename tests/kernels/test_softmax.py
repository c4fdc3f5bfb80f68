import jax
import numpy as np

from combs_jax.kernels import softmax
from tests.support import assert_close


def test_one_pass_with_ties_and_impossible_tokens(monkeypatch):
    monkeypatch.setattr(softmax, "on_cpu", lambda: False)
    logits = np.random.default_rng(0).normal(size=(3, 5000)).astype(np.float32) * 50
    logits[0, [4000, 70]], logits[1, :300] = 999, -np.inf
    top, best, total = softmax.summarize(logits)
    assert best.tolist() == logits.argmax(-1).tolist()
    assert_close(top + np.log(total), np.logaddexp.reduce(np.float64(logits), axis=1), 1e-6)
    gradient = jax.grad(lambda x: jax.numpy.log(softmax.summarize(x)[2]).sum())(logits)
    assert_close(gradient, jax.nn.softmax(logits), 1e-6)
