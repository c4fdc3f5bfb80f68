import jax.numpy as jnp
import numpy as np
import pytest

from combs_jax.cache.store import PAGE, Span, Store, Tree
from combs_jax.kernels.attention import Scoring
from combs_jax.kernels.hopper.chunk_attention import chunk_attention
from combs_jax.kernels.hopper.decode_attention import decode_attention
from tests.kernels.references import BFLOAT16
from tests.support import assert_close

KV_HEADS, SLOTS = 2, 384


def rounded(values):
    return values.astype(jnp.bfloat16).astype(np.float64)


def filled(rng, layout, kv, lengths):
    """A store with the first `lengths` of `kv` over stale values, in shuffled rows or pages, and where they are."""
    batch, dim = kv.shape[0], kv.shape[-1]
    units, size = {"rows": (batch, SLOTS), "ring": (batch, 128), "pages": (batch * SLOTS // PAGE, PAGE)}[layout]
    data = rng.normal(size=(units, KV_HEADS, 2, size, dim))
    order = rng.permutation(units).astype(np.int32).reshape(batch, -1)
    for row, length in enumerate(lengths):
        for slot in range(length):
            data[order[row, slot // size if layout == "pages" else 0], :, :, slot % size] = kv[row, slot]
    return Store(data.astype(jnp.bfloat16), None, layout), {"table": order} if layout == "pages" else {
        "rows": order[:, 0]
    }


def reference(q, kv, seen, scoring):
    """Float64 attention of q [queries, heads, dim] over kv [keys, kv_heads, 2, dim]."""
    kv = np.repeat(kv, q.shape[1] // KV_HEADS, axis=1)
    scores = np.einsum("qhd,khd->hqk", q, kv[:, :, 0]) * scoring.scale
    if scoring.softcap:
        scores = np.tanh(scores / scoring.softcap) * scoring.softcap
    weights = np.exp(scores) * seen
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), kv[:, :, 1])


def causal(positions, window):
    distance = np.asarray(positions)[:, None] - np.arange(SLOTS)
    return (distance >= 0) & (distance < (window or SLOTS))


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("layout", "dim", "group", "pairs", "softcap", "window", "division"),
    [
        ("rows", 128, 4, 64, None, None, None),
        ("pages", 64, 7, 24, None, None, (4, 1)),
        ("ring", 256, 2, 128, 3.0, 100, None),
        ("rows", 96, 1, 0, None, 5, (8, 8)),
    ],
)
def test_decode(layout, dim, group, pairs, softcap, window, division):
    rng, scoring = np.random.default_rng(dim), Scoring(2 * dim**-0.5, softcap, window)
    start, count = np.array([0, 333, SLOTS, 64], np.int32), np.array([1, 1, 0, 1], np.int32)
    q, k, v = (
        rng.normal(size=(4, 1, heads, dim)).astype(np.float32) for heads in (KV_HEADS * group, KV_HEADS, KV_HEADS)
    )
    angles = rng.uniform(0, 7, (4, 1, 1, pairs))

    def turned(x):
        z = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * angles)
        return rounded(np.concatenate([z.real, z.imag, x[..., 2 * pairs :]], -1))

    kv = rounded(rng.normal(size=(4, SLOTS, KV_HEADS, 2, dim)))
    for row in np.flatnonzero(count):
        kv[row, start[row]] = np.stack([turned(k)[row, 0], rounded(v)[row, 0]], 1)
    store, places = filled(np.random.default_rng(0), layout, kv, start)
    turn = np.concatenate([np.cos(angles), np.sin(angles)], 2).astype(np.float32) if pairs else None
    out, written = decode_attention(
        q, k, v, turn, store, Span(start, count, **places), scoring=scoring, division=division
    )

    expected, _ = filled(np.random.default_rng(0), layout, kv, start + count)
    np.testing.assert_allclose(np.float32(written.data), np.float32(expected.data), rtol=2**-7, atol=1e-6)
    assert np.isfinite(np.float32(out)).all()
    for row in np.flatnonzero(count):
        assert_close(
            np.asarray(out)[row], reference(turned(q)[row], kv[row], causal([start[row]], window), scoring), BFLOAT16
        )


@pytest.mark.parametrize(
    ("layout", "dim", "length", "softcap", "window"),
    [("rows", 128, 200, None, None), ("pages", 96, 130, None, 70), ("ring", 256, 16, 3.0, 100)],
)
def test_chunk(interpret, layout, dim, length, softcap, window):
    rng, scoring = np.random.default_rng(dim), Scoring(2 * dim**-0.5, softcap, window)
    start, count = np.array([SLOTS - length - 7, 0], np.int32), np.array([length, 9], np.int32)
    q, kv = rounded(rng.normal(size=(2, length, 4, dim))), rounded(rng.normal(size=(2, SLOTS, KV_HEADS, 2, dim)))
    store, places = filled(rng, layout, kv, start + count)
    out = np.float32(
        chunk_attention(
            q.astype(jnp.bfloat16), store, Span(start, count, **places), scoring=scoring, interpret=interpret
        )
    )
    assert np.isfinite(out).all()
    for row, real in enumerate(count):
        seen = causal(start[row] + np.arange(real), window)
        assert_close(out[row, :real], reference(q[row, :real], kv[row], seen, scoring), BFLOAT16)


@pytest.mark.parametrize("window", [None, 20])
def test_tree(interpret, window):
    rng, scoring, start = np.random.default_rng(0), Scoring(0.25, None, window), 120
    depths, ancestors, path = np.zeros(SLOTS, np.int32), np.zeros((SLOTS, SLOTS), bool), []
    for slot in range(SLOTS):
        path = [*path[: 0 if slot == 245 else rng.integers(len(path) + 1) if rng.random() < 0.05 else None], slot]
        depths[slot], ancestors[slot, path] = len(path) - 1, True
    until = (np.arange(SLOTS) + ancestors.sum(0)).astype(np.int32)
    q, kv = rounded(rng.normal(size=(1, SLOTS - start, 2, 64))), rounded(rng.normal(size=(1, SLOTS, KV_HEADS, 2, 64)))
    span = Span(np.array([start], np.int32), np.array([SLOTS - start], np.int32), tree=Tree(depths[None], until[None]))
    out = chunk_attention(
        q.astype(jnp.bfloat16), filled(rng, "rows", kv, [SLOTS])[0], span, scoring=scoring, interpret=interpret
    )
    seen = ancestors & (depths[:, None] - depths < (window or SLOTS))
    assert_close(np.asarray(out)[0], reference(q[0], kv[0], seen[start:], scoring), BFLOAT16)
