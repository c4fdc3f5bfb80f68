import jax
import numpy as np
import optax
import pytest

import combs_jax as cj
from combs_jax.research import lora_factors, steer
from tests.support import assert_close, random_tokens, tiny_params

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # flax 0.12.12's cannot be imported with JAX 0.12.2
Model = pytest.importorskip("combs_jax.research.nnx").Model
TOKENS = random_tokens((1, 16))


def test_a_dense_model_trains_every_weight_and_no_patch():
    params = tiny_params()
    assert_close(Model(params)(TOKENS)[0], cj.forward(params, TOKENS)[0])
    patched = cj.patch(params, {"final": steer(np.ones(32))})
    assert len(jax.tree.leaves(nnx.state(Model(patched), nnx.Param))) == len(params.named())


def test_optax_trains_the_factors_alone_over_packed_weights():
    params = cj.add_lora(cj.quantize(tiny_params((None,)), "q8_0"), jax.random.key(0), targets=["q", "down"])
    model = Model(params)
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: model.loss(TOKENS))(model)
        optimizer.update(model, gradients)
        return loss

    losses = [float(train_step(model, optimizer)) for _ in range(10)]
    assert losses[-1] < 0.8 * losses[0]
    same = jax.tree.leaves(jax.tree.map(np.array_equal, model.params, params))
    assert same.count(False) == len(jax.tree.leaves(lora_factors(params))) == 4
