import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

import combs_jax as cj
from combs_jax.convert.fit import abstract_weights
from combs_jax.evaluation import packs, streaming
from combs_jax.generation import programs
from combs_jax.model import api
from combs_jax.params import ModelInfo, Params
from combs_jax.sharding.meshes import partition
from combs_jax.sharding.programs import Program
from combs_jax.sharding.weights import device_bytes, splits
from tests.sharding.support import mesh, model
from tests.support import Compiles, assert_close, random_tokens, tiny_params

TOKENS = random_tokens((4, 90), 96)
CASES = {
    "explicit": lambda: (model(), mesh(data=2, model=4), {}),
    "auto, paged": lambda: (model(), mesh("Auto", data=2, model=4), {"kind": "paged"}),
    "few KV heads, int8": lambda: (model(num_kv_heads=2), mesh(model=8), {"dtype": "int8"}),
    "nothing divides": lambda: (tiny_params(qk_norm="full", biases=("q", "o")), mesh(data=3, model=2), {}),
    "packed, tied": lambda: (cj.quantize(model(head="tied"), "q4_0"), mesh(data=2, model=4), {}),
}


def collectives(lowered, dtypes=r"\w+"):
    """The kind and the number of elements of each message in a compiled program."""
    pattern = r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return [
        (kind, int(np.prod([int(size) for size in sizes.split(",") if size])))
        for shapes, kind in re.findall(pattern, lowered.compile().as_text())
        for sizes in re.findall(dtypes + r"\[([\d,]*)\]", shapes)
    ]


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_one_devices(case):
    params, devices, options = CASES[case]()

    def run(params):
        logits, cache = cj.forward(params, TOKENS, cj.init_cache(params, 4, 200, **options), mask=TOKENS > 5)
        cache = cj.rewind(cj.select_rows(cache, [3, 0, 0, 1]), 2)
        return logits, cj.decode(params, logits[:, -1].argmax(-1), cache)[0]

    for got, want in zip(run(cj.shard(params, devices)), run(params), strict=True):
        assert_close(got, want, 2e-3 if "int8" in case else 1e-4)  # a sum's last bit can move a quant by one


@pytest.mark.parametrize(
    ("kind", "options"), [("Explicit", {}), ("Auto", {"cache_kind": "contiguous", "temperature": 1.0, "seed": 1})]
)
def test_generation_equals_one_devices(kind, options):
    params, prompts = model(), [ids[: 5 + 20 * row] for row, ids in enumerate(TOKENS.tolist())]
    sharded = cj.shard(params, mesh(kind, data=2, model=4))
    got = cj.generate(sharded, prompts, max_new_tokens=12, **options)
    assert got == cj.generate(params, prompts, max_new_tokens=12, **options)
    with Compiles() as compiled:
        cj.generate(sharded, prompts, max_new_tokens=12, **options)
    assert not compiled


@pytest.mark.parametrize("rows", [1, 4, 40])
def test_scores_equal_one_devices(rows):
    params, endings = model(), random_tokens((rows, 30), 96, seed=1).tolist()
    pairs = [(TOKENS[row % 3].tolist() + ids[:20], ids[20:]) for row, ids in enumerate(endings)]
    got, want = (cj.score(one, pairs) for one in (cj.shard(params, mesh(data=4, model=2)), params))
    assert_close([one.token_logprobs for one in got], [one.token_logprobs for one in want])


def test_replicas_divide_the_tokens_and_no_stored_key_moves():
    sharded = cj.shard(model(), mesh(data=4, model=2))
    plan = packs.plan_packs([sharded], list(random_tokens((200, 30), 96)), [1] * 200)
    counts = sum(pack.span.count for pack in plan.packs())
    assert counts.shape == (4,) and counts.max() < 1.1 * counts.min()
    move = next(move for pack in plan.packs() for move in pack.moves)
    assert not collectives(streaming._move_slots.lower(streaming._empty_stores(sharded, plan), move))


def test_research_works_on_a_mesh():
    def run(params):
        adapted = cj.add_lora(params, jax.random.key(0), targets="q")
        gradient = jax.jit(jax.grad(lambda params: cj.loss(params, TOKENS[:, :16])))(adapted)
        steered = cj.patch(params, {"layers.0.resid": cj.steer(np.ones(64))})
        captured = cj.capture(steered, TOKENS[:, :16], names="layers.1.attn_weights")
        return gradient.embed, gradient.layers[0]["q"].b, gradient.layers[1]["down"], captured["layers.1.attn_weights"]

    for got, want in zip(run(cj.shard(model(), mesh(data=2, model=4))), run(model()), strict=True):
        assert_close(got, want)


def test_the_callers_mesh_and_jit_change_nothing():
    devices = mesh(data=2, model=4)
    sharded, want = cj.shard(model(), devices), cj.forward(model(), TOKENS[:, :16])[0]
    with jax.set_mesh(devices):
        tokens = jax.device_put(TOKENS[:, :16], jax.P("data"))
        got = jax.jit(lambda params, ids: cj.forward(params, ids, cj.init_cache(params, 4, 16))[0])(sharded, tokens)
    assert_close(got, want)


def test_two_meshes_in_one_call_are_refused():
    first, second = (cj.shard(model(), devices) for devices in (mesh(data=2, model=4), mesh(data=4, model=2)))
    with pytest.raises(cj.CombsError, match="one mesh"):
        cj.forward(first, TOKENS, cj.init_cache(second, 4, 200))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_a_step_has_two_all_reduces_a_layer_and_gathers_only_logits(kind, packed):
    params = model(windows=(None,) * 3)
    sharded = cj.shard(cj.quantize(params, "q8_0") if packed else params, mesh(kind, data=2, model=4))
    cache = cj.init_cache(sharded, 2, 256)
    assert cache.layers[0].data.addressable_shards[0].data.shape[:2] == (1, 1)
    for program in (api._token_in_place, api._step_in_place):
        found = collectives(program.lower(sharded, TOKENS[:2, :1], None, cache, spec=params.spec, output="last"))
        assert found.count(("all-reduce", 64)) == 2 * 3 + 1  # the last is the embedding's
        assert max(size for _, size in found) <= 2 * 96


def test_generation_gathers_no_weight_or_page(monkeypatch):
    decode, lowered = programs.decode, []
    monkeypatch.setattr(programs, "decode", lambda *args: lowered.append(decode.lower(*args)) or decode(*args))
    cj.generate(cj.shard(model(), mesh(data=2, model=4)), TOKENS[:2, :9], max_new_tokens=2)
    assert max(size for _, size in collectives(lowered[0], "f32")) <= 2 * 96


def test_70b_lowers_for_eight_tpus():
    spec = cj.ArchSpec(128256, 8192, 28672, 64, 8, 128, (cj.LayerSpec(cj.Rope(5e5, 128)),) * 80)
    devices, weights = mesh(model=8), abstract_weights(spec, "bfloat16")

    def at(shape, split):
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=NamedSharding(devices, split))

    placed = {path: at(weights[path], split) for path, split in splits(spec, weights, devices).items()}
    params = Params.from_named(spec, ModelInfo(), placed)
    cache = jax.eval_shape(lambda params: cj.init_cache(params, 8, 8192, dtype="bfloat16"), params)
    axes = cache.layers[0].logical_axes
    cache = jax.tree.map(lambda leaf: at(leaf, partition(devices, axes, leaf.shape)), cache)
    traced = jax.jit(cj.decode).trace(params, np.zeros(8, np.int32), cache)
    assert "mhlo.num_partitions = 8" in traced.lower(lowering_platforms=("tpu",)).as_text()
    assert device_bytes(spec, weights, devices) == 17_640_734_720
    assert sum(2 * np.prod(one.data.sharding.shard_shape(one.data.shape)) for one in cache.layers) == 2_684_354_560


def test_on_a_gpu_only_steps_in_bfloat16_try_triton(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    narrow, total = model(dtype="bfloat16"), Program(lambda models: models[0].final_norm.sum(), few_rows=True)
    adapted = cj.add_lora(narrow, jax.random.key(0), targets="q")
    for params, compiled in ((narrow, 0), (model(), 1), (adapted, 2)):
        assert total([params]) == params.final_norm.sum()
        assert total._with_cublas._cache_size() == compiled
    assert jax.jit(total)([model()]) == model().final_norm.sum()
    square = Program(lambda x: x @ x)
    assert square(np.eye(2, dtype=np.float32)).trace() == 2 and square._with_cublas._cache_size() == 1
