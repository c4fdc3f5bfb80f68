import re

import jax
import numpy as np
import pytest

import combs_jax as cj
from combs_jax.research import lora_factors, remat, with_factors
from tests.support import assert_close, from_hf, log_softmax, random_tokens, tiny_hf, tiny_params


@pytest.mark.parametrize(
    ("family", "config", "recompute"), [("qwen2", {}, False), ("gemma3_text", {"sliding_window": 4}, True)]
)
def test_loss_and_gradients_match_torch(family, config, recompute):
    torch = pytest.importorskip("torch")
    model, tokens = tiny_hf(family, pad_token_id=None, **config), random_tokens((2, 12))
    mask = np.arange(12)[None] < np.array([[12], [7]])
    weights = np.broadcast_to(np.arange(12) >= 3, mask.shape)
    labels = torch.tensor(np.where(mask & weights, tokens, -100)).long()
    want = model(torch.tensor(tokens).long(), attention_mask=torch.tensor(mask).long(), labels=labels).loss
    want.backward()
    params = remat(from_hf(model), recompute)
    loss, gradients = jax.jit(jax.value_and_grad(cj.loss))(params, tokens, mask=mask, weights=weights)
    assert_close(loss, want.item())
    gradients = cj.to_tensors(gradients)
    for name, weight in model.named_parameters():
        assert_close(gradients[name], weight.grad.numpy())


def test_loss_skips_padding_wherever_it_is():
    params, tokens = tiny_params(), random_tokens((1, 10))
    want = -log_softmax(cj.forward(params, tokens)[0])[0, np.arange(9), tokens[0, 1:]].mean()
    mask = np.array([[0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0]], bool)
    padded = np.full(mask.shape, -100)
    padded[mask] = tokens[0]
    assert_close(cj.loss(params, tokens), want)
    assert_close(cj.loss(params, padded, mask=mask), want)


def kept_for_backward(function, argument):
    """The arrays that the forward pass hands to the backward pass."""
    return jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(function, x)[1], argument))


def test_remat_keeps_no_activation_from_inside_a_layer():
    params, tokens = tiny_params(), random_tokens((3, 20))
    for recompute in (False, True):
        kept = kept_for_backward(lambda p: cj.forward(p, tokens)[0], remat(params, recompute))
        assert any(array.shape in ((3, 20, 64), (60, 64)) for array in kept) != recompute


@pytest.mark.parametrize("recompute", [False, True])
def test_packed_weights_are_not_kept_unpacked(recompute):
    params = cj.add_lora(cj.quantize(tiny_params(), "q8_0"), jax.random.key(0), targets="q")
    params, tokens = remat(params, recompute), random_tokens((3, 20))
    kept = kept_for_backward(lambda factors: cj.loss(with_factors(params, factors), tokens), lora_factors(params))
    assert kept and not [array for array in kept if array.shape in ((64, 32), (32, 64))]


def test_whole_logits_never_exist():
    params, tokens = tiny_params((None,), vocab_size=101), random_tokens((64, 65))
    program = str(jax.make_jaxpr(jax.grad(cj.loss))(params, tokens))
    rows = [np.prod([int(size) for size in shape.split(",")]) for shape in re.findall(r"\[([\d,]+),101\]", program)]
    assert 0 < max(rows) <= 1024


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([[1]], {}, "nothing to predict"),
        ([[1, 2]], {"weights": [[1, 0]]}, "nothing to predict"),
        ([[1, 2]], {"weights": [1, 1]}, "tokens' shape"),
        ([[1, 2]], {"weights": [[1, -100]]}, "not negative"),
        ([[1, 97]], {}, "vocabulary"),
    ],
)
def test_bad_input_is_refused(tokens, options, message):
    with pytest.raises(cj.CombsError, match=message):
        cj.loss(tiny_params(), tokens, **options)
