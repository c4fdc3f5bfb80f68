import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import combs_jax as cj
from combs_jax.model.linear import Projections
from combs_jax.research import steer, unpatch
from tests.support import Compiles, assert_close, from_hf, hf_logits, log_softmax, random_tokens, tiny_hf, tiny_params

VECTOR = np.random.default_rng(0).normal(size=32).astype(np.float32) * 3
NAMES = ["layers.*.resid", "layers.*.attn_weights", "layers.*.attn_heads"]


def knock_out(key, weights, position, key_positions):
    return jnp.where(key_positions[None] == key, 0, weights)


def by_position(params):
    """Patches whose effect depends on the positions of both queries and keys."""
    return cj.patch(params, {"layers.0.resid": steer(VECTOR, start=5), "layers.*.attn_weights": Partial(knock_out, 2)})


def test_patches_match_hooks_in_transformers():
    torch = pytest.importorskip("torch")
    model, tokens, vector = tiny_hf(), random_tokens((1, 16)), np.linspace(-2, 2, 48, dtype=np.float32)
    patches = {
        "layers.0.v": lambda x, position: x.at[1].set(0),
        "layers.0.mlp_out": lambda x, position: x * position,
        "layers.1.resid": steer(vector),
    }
    got, _ = cj.forward(cj.patch(from_hf(model), patches), tokens)
    first, second = model.model.layers
    first.self_attn.v_proj.register_forward_hook(lambda _, __, out: out * (torch.arange(16) < 8))
    first.mlp.register_forward_hook(lambda _, __, out: out * torch.arange(16)[:, None])
    second.register_forward_hook(lambda _, __, out: out + torch.tensor(vector))
    assert_close(got, hf_logits(model, tokens))


def test_a_patch_means_the_same_in_every_layout():
    params, tokens = by_position(tiny_params()), random_tokens((1, 16))
    want = np.asarray(cj.forward(params, tokens)[0])
    assert np.abs(want - cj.forward(unpatch(params), tokens)[0])[0, 2:].max(-1).min() > 1e-2
    mask = np.array([[0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0]], bool)
    padded = np.zeros_like(tokens)
    padded[mask] = tokens[0, :10]
    assert_close(np.asarray(cj.forward(params, padded, mask=mask)[0])[mask], want[0, :10])
    _, cache = cj.forward(params, tokens[:, :4], cj.init_cache(params, 1, 100))
    assert_close(cj.forward(params, tokens[:, 4:], cache)[0], want[:, 4:])


def test_generate_and_score_obey_patches():
    params, prompts = by_position(tiny_params()), [[5, 6, 7], [5, 6, 7, 8, 9, 10, 11]]
    results = cj.generate(params, prompts, max_new_tokens=6)
    scores = cj.score(params, [(prompt, result.tokens) for prompt, result in zip(prompts, results, strict=True)])
    for prompt, result, score in zip(prompts, results, scores, strict=True):
        logits = np.asarray(cj.forward(params, [[*prompt, *result.tokens]])[0])[0, len(prompt) - 1 : -1]
        assert logits.argmax(-1).tolist() == list(result.tokens)
        assert_close(score.token_logprobs, log_softmax(logits).max(-1))


def test_a_capture_replaces_by_position_whatever_the_padding():
    params, clean, corrupt = tiny_params(), random_tokens((2, 16)), random_tokens((2, 16), seed=1)
    right = np.arange(16)[None] < np.array([[16], [9]])
    left, shifted = right[:, ::-1], np.stack([clean[0], np.roll(clean[1], 7)])
    run = cj.capture(params, shifted, NAMES, mask=left)
    want = np.asarray(run.logits)[left]

    def patched(change):
        return np.asarray(cj.forward(cj.patch(params, {"layers.*.resid": change}), corrupt, mask=right)[0])[right]

    assert_close(patched(run.at(range(16), layers=0)), want)
    with Compiles() as compiled:
        got = patched(run.at(-1, layers=1))
    assert not [name for name in compiled if "step" in name]
    plain, last = np.asarray(cj.capture(params, corrupt, NAMES, mask=right).logits)[right], [15, 24]
    assert_close(got[last], want[last])
    assert_close(np.delete(got, last, 0), np.delete(plain, last, 0))

    with pytest.raises(cj.CombsError, match="captured from 2 rows, and this call has 1"):
        cj.forward(cj.patch(params, {"layers.0.resid": run}), clean[:1])
    with pytest.raises(cj.CombsError, match="captured from 2 rows"):
        cj.generate(cj.patch(params, {"layers.0.resid": run}), [[1], [2, 3]], max_new_tokens=2)
    with pytest.raises(cj.CombsError, match="captured from 2 rows"):
        cj.score(cj.patch(params, {"layers.0.resid": run}), [([1], [2]), ([2, 3], [4])])


def test_one_row_replaces_chosen_heads_of_every_row():
    params, mask = tiny_params(), np.arange(16)[None] >= 3
    source = cj.capture(params, random_tokens((1, 16), seed=2), NAMES, mask=mask)
    patched = cj.patch(params, {"layers.0.attn_weights": source.at(heads=[1, 4])})
    tokens, name = random_tokens((2, 16)), "layers.0.attn_weights"
    want = np.array(cj.capture(params, tokens, NAMES)[name])
    want[:, [1, 4], :13, :13] = np.asarray(source[name])[:, [1, 4], 3:, 3:]
    assert_close(cj.capture(patched, tokens, name)[name], want)


def test_gradients_reach_a_patch_under_vmap():
    params, tokens = tiny_params(), random_tokens((1, 8))

    def logit(strength):
        patched = cj.patch(params, {"layers.0.attn_out": lambda x, position: x + strength * VECTOR})
        return cj.prefill(patched, tokens)[0][0, 3]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(logit)))(np.array([0.09, 0.1, 0.11], np.float32))
    assert_close(slopes[1], (values[2] - values[0]) / 0.02, 1e-2)


def test_untapped_layers_keep_their_fused_products(monkeypatch):
    fused, one = [], Projections.one

    def spy(self, x, name, onto=None):
        fused.append((name, onto is not None))
        return one(self, x, name, onto)

    monkeypatch.setattr(Projections, "one", spy)
    params = cj.patch(tiny_params((None,) * 4), {"layers.1.mlp_out": steer(VECTOR)})
    jax.eval_shape(lambda: cj.hidden_states(params, random_tokens((3, 7))))
    assert fused == [("o", True), ("down", True), ("o", True), ("down", False)]  # the other layers are traced once


def test_patches_stack_in_order_and_are_never_dropped_in_silence():
    params = cj.patch(tiny_params(), {"embed": lambda x, position: 0 * x})
    params = cj.patch(params, {"embed": steer(VECTOR)})
    assert_close(cj.capture(params, random_tokens((1, 16)), "embed", logits=False)["embed"][0, 3], VECTOR)
    assert "patched" in repr(params) and "patched" not in repr(unpatch(params))
    assert cj.add_lora(params, jax.random.key(0), targets="q").patches == params.patches
    with pytest.raises(cj.CombsError, match=r"patched at embed.*unpatch"):
        cj.to_tensors(params)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("final", VECTOR, r"steer\(vector\)"),
        ("final", lambda x: x, r"function of \(x, position\)"),
        ("layers.0.attn_weights", lambda x, position: x, "key_positions"),
        ("layers.0.q", lambda x, position: x[0], r"shape \(6, 8\)"),
        ("final", lambda x, position: None, "not NoneType"),
        ("final", steer(VECTOR[:5]), r"\(32,\), not \(5,\)"),
    ],
)
def test_bad_patches_are_refused(name, change, message):
    with pytest.raises(cj.CombsError, match=message):
        cj.forward(cj.patch(tiny_params(), {name: change}), [[1, 2]])


def test_bad_selections_are_refused():
    params = tiny_params()
    run = cj.capture(params, random_tokens((2, 16)), NAMES)
    for name, change, message in [
        ("layers.0.resid", run.at(heads=0), "no heads"),
        ("layers.0.attn_heads", run.at(heads=6), "from 0 to 5"),
        ("layers.*.resid", run.at(layers=2), "no layer 2"),
        ("layers.0.q", run, "did not capture"),
    ]:
        with pytest.raises(cj.CombsError, match=message):
            cj.patch(params, {name: change})
    narrow = dataclasses.replace(run, activations={"final": np.zeros((2, 16, 8), np.float32)})
    with pytest.raises(cj.CombsError, match="same sizes"):
        cj.forward(cj.patch(params, {"final": narrow}), random_tokens((2, 16)))
