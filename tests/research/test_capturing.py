import dataclasses

import jax
import numpy as np
import pytest

import combs_jax as cj
from combs_jax.model.taps import LAYER_SITES
from combs_jax.research import final_norm
from tests.support import Compiles, assert_close, from_hf, random_tokens, tiny_hf, tiny_params

ALL = ["embed", "final", *(f"layers.*.{site}" for site in LAYER_SITES)]
SOME = ["layers.*.resid", "layers.*.attn_weights"]


def torch_activations(model, tokens, mask):
    """What transformers computes at each name, from hooks."""
    import torch

    found, stack = {}, model.model

    def note(module, name, before=False):
        def hook(_, inputs, output):
            value = inputs[0] if before else output[0] if isinstance(output, tuple) else output
            found[name] = value.numpy().copy()

        module.register_forward_hook(hook)

    note(stack.norm, "final")
    for i, layer in enumerate(stack.layers):
        attention, sandwich = layer.self_attn, hasattr(layer, "post_feedforward_layernorm")
        note(layer, f"layers.{i}.resid")
        note(attention.o_proj, f"layers.{i}.attn_heads", before=True)
        note(layer.mlp.down_proj, f"layers.{i}.mlp_hidden", before=True)
        note(layer.post_attention_layernorm if sandwich else attention, f"layers.{i}.attn_out")
        note(layer.post_feedforward_layernorm if sandwich else layer.mlp, f"layers.{i}.mlp_out")
        for name in "qkv":
            note(getattr(attention, f"{name}_norm", getattr(attention, f"{name}_proj")), f"layers.{i}.{name}")
    with torch.no_grad():
        out = model(
            torch.tensor(tokens).long(),
            attention_mask=torch.tensor(mask).long(),
            position_ids=torch.tensor(mask.cumsum(1) - 1).clamp(0),
            output_attentions=True,
            output_hidden_states=True,
        )
    found |= {f"layers.{i}.attn_weights": weights.numpy() for i, weights in enumerate(out.attentions)}
    return found | {"embed": out.hidden_states[0].numpy()}, out.logits.numpy()


@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen3", {}), ("gemma2", {"sliding_window": 4, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 6})],
)
def test_every_activation_matches_transformers(family, config):
    model, tokens, mask = tiny_hf(family, **config), random_tokens((2, 16)), np.arange(16) >= np.array([[0], [5]])
    want, logits = torch_activations(model, tokens, mask)
    run = cj.capture(from_hf(model), tokens, ALL, mask=mask)
    assert_close(np.asarray(run.logits)[mask], logits[mask])
    assert run.activations.keys() - want.keys() == {"layers.0.resid_mid", "layers.1.resid_mid"}
    for name, value in want.items():
        got = np.asarray(run[name])
        if name.endswith("weights"):
            got, value = got.swapaxes(1, 2), value.swapaxes(1, 2)
        assert_close(got[mask].ravel(), value[mask].ravel())
        assert not got[~mask].any()
    assert_close(run["layers.1.resid_mid"], run["layers.0.resid"] + run["layers.1.attn_out"])


@pytest.mark.parametrize("kind", ["contiguous", "paged"])
def test_cached_runs_capture_what_one_pass_does(kind):
    params, tokens = tiny_params(), random_tokens((1, 128))
    whole = jax.device_get(cj.capture(params, tokens, SOME))
    cache = cj.init_cache(params, 1, 128, kind=kind)
    assert cache.layers[1].layout == "ring"
    for first, last in [(0, 63), (63, 127), (127, 128)]:  # into the ring, across its end, and one token
        run = jax.device_get(cj.capture(params, tokens[:, first:last], SOME, cache))
        cache = jax.device_put(run.cache)
        assert run.positions.tolist() == [list(range(first, last))]
        assert_close(run.logits, whole.logits[:, first:last])
        for i in range(2):
            assert_close(run[f"layers.{i}.resid"], whole[f"layers.{i}.resid"][:, first:last])
            assert_close(run[f"layers.{i}.attn_weights"], whole[f"layers.{i}.attn_weights"][:, :, first:last])
    with pytest.raises(cj.CombsError, match="cache is full"):
        cj.capture(params, [[1]], SOME, cache)


def test_lengths_share_a_program_and_the_lens_ends_at_the_logits():
    params, tokens = tiny_params(), random_tokens((1, 128))
    cj.capture(params, tokens, SOME)
    with Compiles() as compiled:
        run = cj.capture(params, tokens[:, :100], SOME)
    assert not [name for name in compiled if "capture" in name]
    assert run["layers.*.attn_weights"].shape == (2, 1, 6, 100, 100)
    assert_close(cj.unembed(params, final_norm(params, run["layers.1.resid"])), run.logits)
    assert "layers.0.resid" in repr(run)


def test_under_jit_and_vmap_a_bad_row_is_nan():
    params, tokens = tiny_params(), random_tokens((2, 1, 16))
    tokens[1, 0, 3] = 97
    states = jax.jit(jax.vmap(lambda row: cj.capture(params, row, "final", logits=False)["final"]))(tokens)
    assert_close(cj.unembed(params, states[0]), cj.forward(params, tokens[0])[0])
    assert np.isnan(states[1]).all()


def test_wrong_names_list_the_right_ones():
    params = tiny_params()
    with pytest.raises(cj.CombsError, match=r"did you mean 'layers.1.resid'.*layers.\*.mlp_out.*from 0 to 1"):
        cj.capture(params, [[1]], "layers.1.resids")
    with pytest.raises(cj.CombsError, match=r"no activation 'layers.2.q'"):
        cj.patch(params, {"layers.2.q": lambda x, position: x})
    run = cj.capture(params, random_tokens((1, 128)), SOME)
    with pytest.raises(cj.CombsError, match=r"did not capture 'final'; it holds layers\.0"):
        run["final"]
    with pytest.raises(cj.CombsError, match="no token at position 128"):
        run.at([3, 128])
    with pytest.raises(cj.CombsError, match="whole number"):
        run.at(1.5)
    with pytest.raises(cj.CombsError, match="outside this model's vocabulary"):
        cj.capture(params, [[97]], "final")


def test_a_model_without_a_head_can_be_captured():
    params = tiny_params()
    headless = dataclasses.replace(params, head=None, spec=dataclasses.replace(params.spec, head="absent"))
    run = jax.eval_shape(lambda: cj.capture(headless, [[1, 2]], "final"))
    assert run.logits is None and run["final"].shape == (1, 2, 32)
