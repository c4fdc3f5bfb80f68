"""What "pure" promises. One model and a few shapes, so that the tests share their programs."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import combs_jax as cj
from combs_jax.model import api
from combs_jax.weights import nbytes
from tests.support import Compiles, assert_close, random_tokens, relative_error, tiny_params

TOKENS = random_tokens((3, 16))
LONGROPE = cj.Rope(100.0, 8, "longrope", original_length=8, divisors=(1, 1, 2, 2), long_divisors=(2, 3, 5, 9))


@pytest.fixture(scope="module")
def params():
    return tiny_params((None, 4))


@pytest.fixture(scope="module")
def want(params):
    return np.asarray(cj.forward(params, TOKENS)[0])


@pytest.fixture
def empty(params):
    return cj.init_cache(params, 3, 16)


@pytest.fixture
def filled(params, empty):
    return cj.forward(params, TOKENS[:, :10], empty)[1]


def snapshot(cache):
    return [np.array(leaf) for leaf in jax.tree.leaves(cache)]


def test_lists_and_arrays_give_the_same_float32_logits(params, want):
    for tokens in (TOKENS.tolist(), TOKENS.astype(np.int64), TOKENS.astype(np.uint8), jnp.asarray(TOKENS)):
        logits, cache = cj.forward(params, tokens)
        assert (logits.dtype, logits.shape, cache) == (np.float32, (3, 16, 97), None)
        np.testing.assert_array_equal(logits, want)


def test_the_three_stages_make_up_forward():
    params = tiny_params((None,), embed_scale=3.0, logit_softcap=2.0)
    states, _ = cj.hidden_states(params, None, embeds=cj.embed(params, TOKENS))
    assert_close(cj.unembed(params, states), cj.forward(params, TOKENS)[0], 1e-5)


@pytest.mark.parametrize("prompt", [3, 4, 5, 9])
def test_prefill_then_decode_around_the_window(params, empty, want, prompt):
    logits, cache = cj.prefill(params, TOKENS[:, :prompt], empty)
    for position in range(prompt, 16):
        assert_close(logits, want[:, position - 1])
        logits, cache = cj.decode(params, TOKENS[:, position], cache)
    assert_close(logits, want[:, -1])
    assert cache.lengths.tolist() == [16] * 3


def test_prefill_computes_no_other_logits():
    params, tokens = tiny_params((None,), vocab_size=1009), random_tokens((1, 48))
    last, every = (str(jax.make_jaxpr(function)(params, tokens)) for function in (cj.prefill, cj.forward))
    assert "48,1009]" in every
    assert "48,1009]" not in last


@pytest.mark.parametrize("pad_id", [0, 96, -100, 2**40])
@pytest.mark.parametrize("side", ["left", "right", "within"])
def test_a_row_depends_on_neither_its_mates_nor_its_padding(params, empty, want, side, pad_id):
    lengths, rows = np.array([1, 3, 7]), np.arange(3)
    tokens, mask = cj.pad([row[:length] for row, length in zip(TOKENS, lengths, strict=True)])
    real, mask = (
        tokens[mask],
        mask[:, {"right": range(7), "left": range(6, -1, -1), "within": [4, 0, 5, 1, 6, 2, 3]}[side]],
    )
    tokens = np.full(mask.shape, pad_id)
    tokens[mask] = real

    logits = np.asarray(cj.forward(params, tokens, mask=mask.astype(int).tolist())[0])
    assert np.isfinite(logits).all()
    assert_close(logits[mask], want[np.arange(16) < lengths[:, None]])
    logits, cache = cj.prefill(params, tokens, empty, mask=mask)
    for position in range(5):
        assert cache.lengths.tolist() == (lengths + position).tolist()
        assert_close(logits, want[rows, lengths + position - 1])
        logits, cache = cj.decode(params, TOKENS[rows, lengths + position], cache)


def test_a_masked_row_waits(params, filled, want):
    logits, cache = cj.decode(params, TOKENS[:, 10], filled, mask=[1, 0, 1])
    assert np.isfinite(logits).all()
    assert cache.lengths.tolist() == [11, 10, 11]
    assert_close(cj.decode(params, TOKENS[:, 10], cache)[0][1], want[1, 10])


def test_masked_embeddings_may_hold_anything(params, want):
    embeds, mask = np.array(cj.embed(params, TOKENS)), np.broadcast_to(np.arange(16) < 12, (3, 16))
    embeds[~mask] = np.nan
    assert_close(cj.prefill(params, None, embeds=embeds, mask=mask)[0], want[:, 11])


def test_a_cache_is_a_value(params, filled, want):
    before = snapshot(filled)
    cj.forward(params, TOKENS[::-1, :6], filled)
    cj.decode(params, TOKENS[:, 0], filled)
    assert_close(cj.forward(params, TOKENS[:, 10:], filled)[0], want[:, 10:])
    np.testing.assert_equal(snapshot(filled), before)
    assert_close(cj.decode(params, TOKENS[:, 10], jax.device_get(filled))[0], want[:, 10])


def test_donation_updates_in_place():
    params = tiny_params((None,))
    cache = cj.init_cache(params, 1, 2**15)
    for program in (api._token_in_place, api._step_in_place):
        step = program.lower(params, TOKENS[:1, :1], None, cache, spec=params.spec, output="last").compile()
        assert step.memory_analysis().temp_size_in_bytes < nbytes(cache) / 4

    address = cache.layers[0].data.unsafe_buffer_pointer()
    _, after = cj.decode(params, [5], cache, donate=True)
    assert after.layers[0].data.unsafe_buffer_pointer() == address
    with pytest.raises(cj.CombsError, match="given up with donate=True"):
        cj.decode(params, [5], cache)


@pytest.mark.parametrize("donate", [False, True])
def test_a_refused_call_leaves_the_cache_usable(params, filled, want, donate):
    with pytest.raises(cj.CombsError, match="row 0 holds 10 of max_len=16 tokens and cannot take 7"):
        cj.forward(params, TOKENS[:, :7], filled, donate=donate)
    for bad in (97, -1, 2**32 + 5):
        with pytest.raises(cj.CombsError, match=r"tokens\[1.*outside this model's vocabulary"):
            cj.decode(params, [1, bad, 1], filled, donate=donate)
    logits, full = cj.forward(params, TOKENS[:, 10:], filled, donate=donate)  # its bucket of 16 overflows nothing
    assert_close(logits, want[:, 10:])
    with pytest.raises(cj.CombsError, match="the cache is full"):
        cj.decode(params, [1, 1, 1], full, donate=donate)


@pytest.mark.parametrize("kind", ["contiguous", "paged"])
def test_a_bad_id_on_the_device_leaves_a_donated_cache_as_it_was(params, kind):
    """The step has run by the time its ids are read. Here it would take a page, and overwrite a slot of the ring."""
    _, cache = cj.prefill(params, random_tokens((3, 64)), cj.init_cache(params, 3, 128, kind=kind))
    before = jax.tree.map(np.array, cache)
    with pytest.raises(cj.CombsError, match=r"token id 97 at tokens\[1, 0\]"):
        cj.decode(params, jnp.array([1, 97, 1]), cache, donate=True)
    np.testing.assert_equal(snapshot(cache), snapshot(before))

    logits, cache = cj.decode(params, jnp.array([1, 97, 1]), cache, mask=[1, 0, 1], donate=True)
    assert_close(logits[::2], cj.decode(params, [1, 1, 1], before)[0][::2])
    assert cache.lengths.tolist() == [65, 64, 65]


def test_a_loop_knows_its_lengths_without_reading_them(params, monkeypatch):
    _, cache = cj.prefill(params, TOKENS[:, :10], cj.init_cache(params, 3, 16))
    with monkeypatch.context() as patch:
        patch.delattr(jax, "device_get")
        for _ in range(6):
            _, cache = cj.decode(params, [1, 1, 1], cache, mask=[0, 1, 0])
        with pytest.raises(cj.CombsError, match="row 1 holds 16"):
            cj.decode(params, [1, 1, 1], cache)
    assert cj.decode(params, [1, 1, 1], cj.rewind(cache, 1))[1].lengths.tolist() == [10, 16, 10]


def test_200_lengths_compile_at_most_12_programs():
    params = tiny_params((None,), vocab_size=11)
    with Compiles() as names:
        for length in range(1, 201):
            cj.prefill(params, np.ones((1, length), np.int32))
    assert 0 < len(names) <= len({api.bucket(length) for length in range(1, 4097)}) <= 12


def test_a_long_call_runs_in_chunks(monkeypatch):
    """It starts empty, so it may cross longrope's boundary between two of its chunks."""
    params, tokens = (
        tiny_params((None, 4), rope=dataclasses.replace(LONGROPE, original_length=130)),
        random_tokens((2, 256)),
    )
    mask = np.arange(256) < np.array([[256], [100]])
    want = np.asarray(cj.forward(params, tokens, mask=mask)[0])
    monkeypatch.setattr(api, "CHUNK_TOKENS", 256)
    logits, cache = cj.forward(params, tokens, cj.init_cache(params, 2, 256), mask=mask)
    assert_close(np.asarray(logits)[mask], want[mask])
    assert (cache.lengths.tolist(), cache.rope_lengths) == ([256, 100], None)
    assert_close(cj.prefill(params, tokens, cj.init_cache(params, 2, 256), mask=mask)[0], want[[0, 1], [255, 99]])


def test_longrope_is_refused_across_its_boundary_unless_pinned():
    params = tiny_params((None,), rope=LONGROPE)
    _, cache = cj.forward(params, TOKENS[:, :6], cj.init_cache(params, 3, 16))
    with pytest.raises(cj.CombsError, match=r"past 8 tokens.*rope_length"):
        cj.forward(params, TOKENS[:, 6:], cache)
    _, cache = cj.forward(params, TOKENS[:, :6], cj.init_cache(params, 3, 16, rope_length=16))
    assert_close(cj.forward(params, TOKENS[:, 6:], cache)[0], cj.forward(params, TOKENS)[0][:, 6:])


def test_spec_changes_the_mathematics(params, want):
    wide = tiny_params((None, None))
    assert relative_error(cj.forward(wide, TOKENS)[0], want) > 0.01
    assert_close(cj.forward(wide, TOKENS, spec=params.spec)[0], want)


def test_jit_marks_failed_rows(params, filled, want):
    tokens, mask = TOKENS[:, 9:].copy(), np.arange(7) >= np.array([[1], [1], [0]])
    tokens[1, 3] = 97
    call = jax.jit(lambda params, tokens, cache, mask: cj.forward(params, tokens, cache, mask=mask))
    logits, cache = call(params, tokens, filled, mask)
    assert_close(logits[0, 1:], want[0, 10:])
    assert np.isnan(logits[1:]).all()
    assert cache.failed.tolist() == [False, True, True]

    logits, cache = call(params, TOKENS[:, 9:], cache, np.arange(7) < np.array([[0], [1], [1]]))
    assert np.isnan(logits).all(axis=(1, 2)).tolist() == cache.failed.tolist() == [False, True, True]
    with pytest.raises(cj.CombsError, match="row 1 of this cache failed under a trace"):
        cj.decode(params, [1, 1, 1], cache)
    assert np.isnan(jax.jit(cj.embed)(params, np.array([-1, 0, 97]))).all(1).tolist() == [True, False, True]


def test_scan(params, filled, want):
    def body(cache, tokens):
        logits, cache = cj.decode(params, tokens, cache, donate=True)
        return cache, logits

    cache, logits = jax.lax.scan(body, filled, np.concatenate([TOKENS[:, 10:], TOKENS[:, :1]], 1).T)
    assert_close(logits[:6].swapaxes(0, 1), want[:, 10:])
    assert np.isnan(logits[6]).all()
    assert cache.failed.all()


def test_vmap_over_models_and_their_caches(params, empty, want):
    other = tiny_params((None, 4), seed=1)
    both = jax.tree.map(lambda *leaves: np.stack(leaves), (params, empty), (other, empty))
    logits, caches = jax.vmap(lambda params, cache: cj.forward(params, TOKENS, cache))(*both)
    assert_close(logits, np.stack([want, cj.forward(other, TOKENS)[0]]))
    assert caches.lengths.tolist() == [[16] * 3] * 2


def test_grad_and_jvp_match_a_finite_difference():
    params, tokens = tiny_params((None,)), random_tokens((1, 140))  # more than one block of attention
    direction = jax.tree.map(np.asarray, tiny_params((None,), seed=1))

    def loss(params):
        logits, _ = cj.forward(params, tokens, cj.init_cache(params, 1, 140))
        return jnp.mean(logits**2)

    def moved(size):
        return jax.tree.map(lambda weight, step: np.asarray(weight) + size * step, params, direction)

    slope = float(jax.jit(loss)(moved(2e-3)) - jax.jit(loss)(moved(-2e-3))) / 4e-3
    pairs = zip(jax.tree.leaves(jax.jit(jax.grad(loss))(params)), jax.tree.leaves(direction), strict=True)
    reverse = sum(np.vdot(np.asarray(gradient), step) for gradient, step in pairs)
    assert reverse == pytest.approx(slope, rel=1e-2)
    assert float(jax.jit(lambda: jax.jvp(loss, (params,), (direction,))[1])()) == pytest.approx(reverse, rel=1e-3)


def test_a_failed_rows_gradients_are_nan():
    params, mask = tiny_params((None,)), np.arange(6) < np.array([[4], [6]])
    cache, embeds = cj.init_cache(params, 2, 4), cj.embed(params, TOKENS[:2, :6])
    gradient = jax.jit(jax.grad(lambda embeds: cj.prefill(params, None, cache, embeds=embeds, mask=mask)[0].sum()))(
        embeds
    )
    assert np.isfinite(gradient[0]).all()
    assert np.isnan(gradient[1]).any()


def test_a_residual_beyond_float16_stays_finite():
    params = tiny_params((None,), "bfloat16", post_norms=True)
    huge = dict.fromkeys(("attn_out_norm", "mlp_out_norm"), jnp.full(32, 40000, jnp.bfloat16))
    logits, _ = cj.forward(params.replace(layers=(params.layers[0] | huge,)), TOKENS)
    assert np.isfinite(logits).all()
    assert np.std(logits) > 0.5


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda p: cj.forward(p, [[1.0, 2.0]]), "integer token ids, not float64"),
        (lambda p: cj.forward(p, [[True]]), "not bool"),
        (lambda p: cj.forward(p, "Hello"), "encode text"),
        (lambda p: cj.forward(p, [1, 2]), r"\[batch, seq\].*wrap one sequence"),
        (lambda p: cj.decode(p, [[1]]), r"shape \[batch\]"),
        (lambda p: cj.forward(p, [[1, 2], [3]]), r"combs_jax\.pad"),
        (lambda p: cj.forward(p, [[]]), "empty"),
        (lambda p: cj.forward(p, None), "either tokens"),
        (lambda p: cj.forward(p, [[1]], embeds=np.ones((1, 1, 32))), "either tokens"),
        (lambda p: cj.forward(p, None, embeds=np.ones((1, 1, 31))), r"\[batch, seq, 32\]"),
        (lambda p: cj.forward(p, [[1]], mask=[[1, 1]]), "just these tokens"),
        (lambda p: cj.forward(p, [[1, 1]], mask=[[0, -1e9]]), "additive"),
        (lambda p: cj.forward(p, [[1]], {}), "init_cache"),
        (lambda p: cj.forward(p, [[1]], cj.init_cache(p, 3, 16)), "3 rows"),
        (lambda p: cj.forward(p, TOKENS, cj.init_cache(tiny_params((None,)), 3, 16)), "another model"),
        (lambda p: cj.forward(p.named(), [[1]]), "params must come from"),
        (lambda p: cj.forward(p, [[1]], spec=dataclasses.replace(p.spec, num_kv_heads=1)), r"needs layers\.0\.k"),
        (lambda p: cj.embed(p, [97]), "outside"),
        (lambda p: cj.unembed(p, np.ones(31)), "states must be"),
        (lambda p: cj.pad([1, 2]), "row 0"),
    ],
)
def test_bad_input_names_the_cause(params, call, cause):
    with pytest.raises(cj.CombsError, match=cause):
        call(params)


IMPORT_EVERYTHING = """
import sys, jax, jax._src.xla_bridge
before = dict(jax.config.values)
import combs_jax as cj
for name in cj.__all__:
    getattr(cj, name)
assert {key: jax.config.values[key] for key in before} == before
assert not jax._src.xla_bridge.backends_are_initialized()
assert not {"torch", "transformers"} & set(sys.modules)
"""


def test_importing_changes_no_setting_and_touches_no_device(request):
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], check=True, cwd=request.config.rootpath)


def test_a_spec_without_a_weight_leaves_it_out():
    params = tiny_params((None,), biases=("q", "head"))
    spec = dataclasses.replace(params.spec, biases=(), pre_norms=False)
    bare = cj.Params.from_named(spec, params.info, params.replace(head_bias=None).named())
    assert_close(cj.forward(params, TOKENS, spec=spec)[0], cj.forward(bare, TOKENS)[0])
