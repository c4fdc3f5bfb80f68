"""The whole model lowers for CUDA with its kernels, and without them where they do not apply."""

import collections
import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest

import combs_jax as cj
from combs_jax.cache.store import Span, Tree
from combs_jax.kernels import dispatch
from combs_jax.kernels.hopper.products import products
from combs_jax.kernels.matmul import Fused, Operands
from combs_jax.model.decoder import run_layers
from combs_jax.model.logprobs import token_logprobs
from combs_jax.quant import Packed
from combs_jax.quantization import random_quantized

ROPE = cj.Rope(1e4, 64)
SPEC = cj.ArchSpec(1000, 256, 512, 4, 2, 64, (cj.LayerSpec(ROPE),) * 3 + (cj.LayerSpec(ROPE, 100),) * 3)


@pytest.fixture(autouse=True, scope="module")
def hopper():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "_chip", lambda: "9.0")
        jax.clear_caches()
        yield
    jax.clear_caches()


def abstract(spec, mix, batch, length, **options):
    def make():
        key = jax.random.key(0)
        params = random_quantized(spec, key, mix) if mix else cj.init_params(spec, key)
        return params, jnp.zeros((batch, length), jnp.int32), cj.init_cache(params, batch, 512, **options)

    return jax.eval_shape(make)


def kernels(function, *args, platform="cuda"):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    holders = [body for body in text.split("func.func") if "@mosaic_gpu_v2" in body]
    return collections.Counter(re.search(r"@([a-z_]*[a-z])", body)[1] for body in holders)


@pytest.mark.parametrize(("mix", "batch", "kind"), [("q6_k", 1, "contiguous"), (None, 16, "paged")])
def test_each_distinct_decode_kernel_is_lowered_once(mix, batch, kind):
    found = kernels(cj.forward, *abstract(SPEC, mix, batch, 1, kind=kind))
    assert found == {"products": 5, "decode_attention": 2}


@pytest.mark.parametrize(("mix", "kernel"), [(None, "streamed_products"), ("q4_k", "products")])
@pytest.mark.parametrize("batch", [20, 64, 128])
def test_a_large_batch(mix, kernel, batch):
    assert kernels(cj.forward, *abstract(SPEC, mix, batch, 1)) == {kernel: 5, "decode_attention": 2}


@pytest.mark.parametrize("rows", [48, 64, 128])
@pytest.mark.parametrize("out", [2048, 4096, 8192, 16384])
@pytest.mark.parametrize("gate", [None, "silu"])
def test_every_tiling_for_many_rows_fits_shared_memory(rows, out, gate):
    count, x = 2 if gate else 1, jax.ShapeDtypeStruct((rows, 1024), jnp.bfloat16)
    operands = Operands(x, (Packed.abstract("q4_0", (out, 1024)),) * count, (None,) * count, None, None)
    assert kernels(lambda operands: products(operands, Fused(0.0, 0.0, gate)), operands) == {"products": 1}


def test_a_chunk_with_a_softcap():
    spec = dataclasses.replace(SPEC, attn_softcap=50.0, head_dim=256)
    assert kernels(cj.forward, *abstract(spec, None, 1, 200)) == {"chunk_attention": 2}


def test_a_long_packed_prefill():
    assert kernels(cj.prefill, *abstract(SPEC, "q4_k", 16, 256)) == {
        "chunk_attention": 2,
        "gated_matmul": 1,
        "products": 1,
    }


@pytest.mark.parametrize("mix", [None, "q4_0"])
def test_an_adapted_model_keeps_the_kernel_for_its_base_weights(mix):
    params, tokens, cache = abstract(SPEC, mix, 1, 1)
    adapted = jax.eval_shape(lambda params: cj.add_lora(params, jax.random.key(0)), params)
    text = jax.jit(cj.forward).trace(adapted, tokens, cache).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and not any("bf16" in line for line in products)
    assert kernels(cj.forward, adapted, tokens, cache)["products"] >= 4


def test_a_tree():
    def run(params, tokens, _):
        span = Span(tokens[:, 0], tokens[:, 1], tree=Tree(tokens, tokens))
        return run_layers(params, SPEC, cj.embed(params, tokens), (), span, tokens)[0]

    assert kernels(run, *abstract(SPEC, None, 1, 256)) == {"chunk_attention": 2}


@pytest.mark.parametrize("length", [2, 40])
def test_gradients_pass_through_packed_weights(length):
    params, tokens, _ = abstract(SPEC, "q4_0", 1, length)
    gradient = jax.grad(lambda embeds, params: cj.forward(params, None, embeds=embeds)[0].sum())
    assert not kernels(gradient, jax.eval_shape(cj.embed, params, tokens), params)


def test_twins_serve_grad_vmap_and_other_platforms():
    params, tokens, cache = abstract(SPEC, None, 1, 1)
    assert not kernels(jax.grad(lambda *args: cj.forward(*args)[0].sum()), params, tokens, cache)
    assert not kernels(lambda p, t, c: jax.vmap(lambda t: cj.forward(p, t, c))(t[None]), params, tokens, cache)
    assert not kernels(cj.forward, params, tokens, cache, platform="tpu")
    with cj.plain_jax():
        assert not kernels(cj.forward, params, tokens, cache)


@pytest.mark.parametrize(
    ("changes", "mix", "count"),
    [
        ({}, None, 1),
        ({"vocab_size": 1024}, None, 1),
        ({"vocab_size": 1001}, None, 0),
        ({"logit_softcap": 30.0}, None, 0),
        ({"logit_scale": 0.5}, None, 0),
        ({"biases": ("head",)}, None, 0),
        ({}, "q4_0", 0),
    ],
)
def test_scoring_skips_the_logits_of_a_bare_head(changes, mix, count):
    spec = dataclasses.replace(SPEC, **changes)
    params, tokens, _ = abstract(spec, mix, 1, 2048)

    def total(states, params, tokens):
        return token_logprobs(params, spec, states[0], tokens[0])[0].sum()

    arguments = jax.eval_shape(cj.embed, params, tokens), params, tokens
    assert kernels(total, *arguments).total() == count
    assert not kernels(jax.grad(total), *arguments)
