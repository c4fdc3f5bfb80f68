import jax
import jax.numpy as jnp
import numpy as np
import pytest

import combs_jax as cj
from combs_jax.model.logprobs import token_logprobs
from tests.support import assert_close, random_tokens, tiny_params


def test_values_and_gradients_are_those_of_the_whole_matrix():
    params = tiny_params(logit_softcap=3.0)
    states, targets = np.random.default_rng(0).normal(size=(2500, 32)).astype(np.float32), random_tokens(2500)

    def chunked(params, states):
        logprobs, greedy = token_logprobs(params, params.spec, states, targets)
        return logprobs.sum(), (logprobs, greedy)

    def whole(params, states):
        logits = cj.unembed(params, states)
        logprobs = jax.nn.log_softmax(logits)[np.arange(2500), targets]
        return logprobs.sum(), (logprobs, logits.argmax(-1) == targets)

    got, want = (jax.jit(jax.grad(f, (0, 1), has_aux=True))(params, states) for f in (chunked, whole))
    assert_close(got[0][0].head, want[0][0].head)
    assert_close(got[0][1], want[0][1])
    assert_close(got[1][0], want[1][0])
    np.testing.assert_array_equal(got[1][1], want[1][1])


@pytest.mark.parametrize("differentiated", [False, True])
def test_32k_tokens_with_a_262k_vocabulary_need_under_2_gb(differentiated):
    spec = cj.ArchSpec(262_208, 64, 64, 1, 1, 64, (cj.LayerSpec(None),), logit_softcap=30.0)
    params = jax.eval_shape(lambda: cj.init_params(spec, jax.random.key(0)))

    def total(states, params, targets):
        return token_logprobs(params, spec, states, targets)[0].sum()

    states, targets = jax.ShapeDtypeStruct((32_768, 64), jnp.float32), jax.ShapeDtypeStruct((32_768,), jnp.int32)
    program = jax.jit(jax.grad(total) if differentiated else total).lower(states, params, targets).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2e9
