import jax
import numpy as np
import pytest

import combs_jax as cj
from combs_jax.quantization import random_quantized
from combs_jax.research import remat
from combs_jax.weights import nbytes
from tests.support import assert_close, random_tokens, relative_error, tiny_params


def test_packed_and_unpacked_agree_in_logits_and_gradients():
    dense = tiny_params(windows=(None,), head="tied")
    packed = cj.quantize(dense, "Q8_0")
    assert packed.embed.kind == packed.layers[0]["down"].kind == "q8_0"
    assert not isinstance(packed.layers[0]["o"], cj.Packed)  # 48 wide
    unpacked = cj.dequantize(packed)
    assert jax.tree.structure(unpacked) == jax.tree.structure(dense)
    assert 0 < relative_error(unpacked.embed, dense.embed) < 0.01

    @jax.jit
    def logits_and_gradient(params, tokens):
        logits, pull = jax.vjp(lambda x: cj.forward(params, None, embeds=x)[0], cj.embed(params, tokens))
        return logits, pull(logits)[0]

    tokens = random_tokens((1, 8))
    for got, want in zip(logits_and_gradient(packed, tokens), logits_and_gradient(unpacked, tokens), strict=True):
        assert_close(got, want)


def test_patches_and_remat_stay():
    marked = remat(cj.patch(tiny_params(windows=(None,), head="tied"), {"layers.0.mlp_out": lambda x, position: x}))
    packed = cj.quantize(marked, "q8_0")
    assert packed.remat and packed.patches is marked.patches and packed.embed.kind == "q8_0"


def test_types_that_need_a_search_point_to_llama_quantize():
    with pytest.raises(cj.CombsError, match="llama-quantize"):
        cj.quantize(tiny_params(), "q4_k_m")
    with pytest.raises(cj.CombsError, match="multiple of 32"):
        cj.quantize(tiny_params(hidden_size=24, intermediate_size=40), "q8_0")


def test_a_forward_pass_holds_about_one_layer_unpacked():
    spec = cj.ArchSpec(1024, 1024, 4096, 8, 2, 128, (cj.LayerSpec(cj.Rope(1e4, 128)),) * 6)
    params = jax.eval_shape(lambda key: random_quantized(spec, key, "q4_0", "float32"), jax.random.key(0))
    program = jax.jit(lambda params, tokens: cj.forward(params, tokens)[0]).lower(params, random_tokens((1, 4)))
    layer = nbytes(jax.eval_shape(cj.dequantize, params).layers[0])
    assert program.compile().memory_analysis().temp_size_in_bytes < 1.5 * layer


def test_a_full_size_mix_is_as_large_as_the_released_file(shared):
    spec = cj.load_spec(shared / "data/configs/Llama-3.1-8B.json")
    params = jax.eval_shape(lambda key: random_quantized(spec, key, "q4_k_m"), jax.random.key(0))
    assert np.isclose(nbytes(params), 4.92e9 * 1.02, rtol=0.01)
