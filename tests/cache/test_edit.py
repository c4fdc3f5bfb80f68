"""Appending, rewinding and forking, in any order, against the uncached model."""

import jax
import numpy as np
import pytest

import combs_jax as cj
from tests.generation.support import uncached_logits
from tests.support import assert_close, random_tokens, tiny_params

REACH = 64 + 1 - 8  # of the ring of a window of 8


def filled(params, lengths, max_len=256, **options):
    tokens, mask = cj.pad([random_tokens(length, seed=length) for length in lengths])
    return cj.prefill(params, tokens, cj.init_cache(params, len(lengths), max_len, **options), mask=mask)[1]


@pytest.mark.parametrize("kind", ["contiguous", "paged"])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_random_edits_match_the_uncached_model(kind, dtype):
    params, rng, outcomes = tiny_params(), np.random.default_rng(0), set()
    branches = [(cj.init_cache(params, 3, 256, kind=kind, dtype=dtype), [[], [], []], np.zeros(3, int))]
    for _ in range(150):
        cache, rows, peaks = branches[-1 if rng.random() < 0.9 else rng.integers(len(branches))]
        action = rng.choice(["append", "rewind", "select", "reset"], p=[0.5, 0.3, 0.17, 0.03])
        lengths = np.array([len(row) for row in rows])
        if action == "append":
            counts = np.minimum(rng.choice([0, 1, 3, 30, 64], 3), 256 - lengths)
            tokens, mask = rng.integers(0, 97, (3, 64)), np.arange(64)[None] < counts[:, None]
            logits, cache = cj.forward(params, tokens, cache, mask=mask)
            rows = [row + tokens[index, : counts[index]].tolist() for index, row in enumerate(rows)]
            for index in np.flatnonzero(counts):
                expected = uncached_logits(params, rows[index][:1], [*rows[index][1:], 0])[lengths[index] :]
                assert_close(np.asarray(logits)[index, : counts[index]], expected, 0.15 if dtype == "int8" else 1e-4)
        elif action == "rewind":
            counts = np.minimum(rng.choice([0, 1, 5, 16, 40], 3), lengths)
            if ((lengths > counts) & (peaks > 64) & (peaks - lengths + counts > REACH)).any():
                with pytest.raises(cj.CombsError, match="ring"):
                    cj.rewind(cache, counts)
                outcomes.add("refused")
                continue
            cache, rows = cj.rewind(cache, counts), [row[: len(row) - n] for row, n in zip(rows, counts, strict=True)]
        elif action == "select":
            chosen = rng.integers(0, 3, 3)
            cache, rows, peaks = cj.select_rows(cache, chosen), [rows[index] for index in chosen], peaks[chosen]
        else:
            cache, rows = cj.reset(cache, [1]), [rows[0], [], rows[2]]
        lengths = [len(row) for row in rows]
        assert np.asarray(cache.lengths).tolist() == lengths
        branches.append((cache, rows, np.where(lengths, np.maximum(peaks, lengths), 0)))
        outcomes.add(action)
    assert len(outcomes) == 5


@pytest.mark.parametrize("window", [8, 48])
def test_a_wrapped_ring_rewinds_as_far_as_it_is_right_and_no_further(window):
    params, reach = tiny_params(windows=(None, window)), 65 - window
    cache, ids = filled(params, [128]), random_tokens(128, seed=128).tolist()
    assert reach >= 16
    logits, _ = cj.decode(params, [ids[-reach]], cj.rewind(cache, reach))
    assert_close(np.asarray(logits), uncached_logits(params, ids[: 129 - reach], [0]))
    with pytest.raises(cj.CombsError, match=f"reaches back {reach} tokens"):
        cj.rewind(cj.rewind(cache, reach), 1)
    assert cj.rewind(cache, 128).usage.tokens == 0


def test_rows_share_whole_pages_and_rewinding_frees_them():
    cache = filled(tiny_params(windows=(None,)), [130], kind="paged", pages=6)
    assert cache.usage[:3] == (130, 3 * 64, 6 * 64)
    three = cj.repeat_rows(cache, 3)
    assert three.usage[:3] == (390, 5 * 64, 6 * 64)
    assert cj.rewind(three, 2).usage.used_slots == 2 * 64
    assert cj.reset(three).usage.used_slots == 0
    with pytest.raises(cj.CombsError, match="more pages"):
        cj.repeat_rows(cache, 5)


def test_the_default_pool_grows_with_the_rows():
    cache = cj.repeat_rows(cj.init_cache(tiny_params(), 2, 100, kind="paged"), 3)
    assert (cache.batch, cache.usage.slots) == (6, 6 * 128)


def test_longrope_is_not_rewound_across_its_boundary_unless_pinned():
    rope = cj.Rope(1e4, 8, "longrope", original_length=8, divisors=(1.0,) * 4, long_divisors=(2.0,) * 4)
    params = tiny_params(windows=(None,), rope=rope)
    cache = filled(params, [12])
    assert cj.rewind(cache, 3).usage.tokens == 9
    with pytest.raises(cj.CombsError, match="longrope"):
        cj.rewind(cache, 4)
    assert cj.rewind(cache.replace(rope_lengths=cache.lengths), 4).usage.tokens == 8


@pytest.mark.parametrize("kind", ["contiguous", "paged"])
def test_under_a_trace_an_impossible_edit_marks_its_row(kind):
    params = tiny_params()
    cache = filled(params, [64, 5, 5], kind=kind, dtype="float32")
    edited = jax.jit(lambda n, rows: cj.select_rows(cj.rewind(cache, n), rows))(
        np.int32([4, 6, 0]), np.int32([1, 0, 7])
    )
    assert np.asarray(edited.failed).tolist() == [True, False, True]
    assert np.asarray(edited.lengths)[1] == 60
    with pytest.raises(cj.CombsError, match="failed under a trace"):
        cj.decode(params, [1, 1, 1], edited, donate=True)
    assert not np.asarray(cj.reset(edited, [0, -1]).failed).any()


@pytest.mark.parametrize(
    ("edit", "argument", "message"),
    [
        (cj.rewind, 1, "row 0 cannot be rewound by 1 tokens: it holds 0"),
        (cj.rewind, -1, "from 0"),
        (cj.rewind, 2**32, "cannot be rewound"),
        (cj.rewind, 0.5, "whole numbers"),
        (cj.rewind, [0, 0], "each of the 3 rows"),
        (cj.select_rows, [3], "no row 3"),
        (cj.select_rows, [], "at least one"),
        (cj.select_rows, [True, False, True], "whole numbers"),
        (cj.reset, [[0]], "list of row numbers"),
        (cj.repeat_rows, 0, "times"),
    ],
)
def test_bad_edits_are_refused(edit, argument, message):
    with pytest.raises(cj.CombsError, match=message):
        edit(cj.init_cache(tiny_params(), 3, 256, dtype="float32"), argument)
