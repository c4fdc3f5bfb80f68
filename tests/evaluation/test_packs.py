import jax
import numpy as np
import pytest

from combs_jax.evaluation import packs, streaming
from tests.evaluation.support import few_shot_pairs, tiny_model
from tests.support import random_tokens


def plan_for(sequences, wanted=None):
    rows = [np.array(ids, np.int32) for ids in sequences]
    return packs.plan_packs([tiny_model()], rows, wanted or [len(ids) for ids in rows])


def visible_prefixes(plan):
    """Plays the packs on a store of token ids, and gives the ids that each place attends to."""
    store, seen = np.full(plan.slots, -1), []
    for pack in plan.packs():
        for sources, span in pack.moves:
            store[span.start[0] : span.start[0] + span.count[0]] = store[sources[0, : span.count[0]]]
        start, count, tree = pack.span.start[0], pack.span.count[0], pack.span.tree
        store[start : start + count] = pack.tokens[0, :count]
        for slot in range(start, start + count):
            ancestors = np.flatnonzero(tree.until[0, : slot + 1] > slot)
            assert tree.positions[0, ancestors].tolist() == list(range(len(ancestors)))
            seen.append(tuple(store[ancestors]))
    return seen


@pytest.mark.parametrize("seed", range(20))
def test_each_prefix_is_computed_once_and_sees_just_itself(seed, monkeypatch):
    monkeypatch.setattr(packs, "pack_lengths", lambda sharded: (16,))
    monkeypatch.setattr(packs, "MOVED_AT_ONCE", 3)
    rng, sequences = np.random.default_rng(seed), [[0]]
    for _ in range(30):
        stem = sequences[rng.integers(len(sequences))]
        sequences.append(stem[: rng.integers(len(stem) + 1)] + rng.choice([0, 1, 256], rng.integers(1, 25)).tolist())
    plan = plan_for(sequences)
    seen, prefixes = visible_prefixes(plan), [tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))]
    assert plan.tokens == len(seen) == len(set(prefixes))
    assert [seen[place] for place in plan.places] == prefixes


def test_only_the_last_pack_has_padding():
    plan = plan_for([context + continuation for context, continuation in few_shot_pairs(questions=400)])
    counts = [pack.span.count.sum() for pack in plan.packs()]
    assert len(counts) > 2 and set(counts[:-1]) == {plan.size}


def test_long_unshared_sequences_of_one_length_take_plain_rows(monkeypatch):
    monkeypatch.setattr(packs, "pack_lengths", lambda sharded: (256, 1024, 4096))
    tokens = random_tokens((4, 2047))
    tokens[:, 0] = 1
    plan = plan_for(tokens)
    assert (plan.rows, plan.length, plan.slots) == (4, 2048, 0)
    assert plan_for([*tokens[:3], tokens[3, :9]] * 2).slots
    tokens[:, :500] = 1
    assert plan_for(tokens).tokens == 500 + 4 * 1547 - (4 - len(set(tokens[:, 500])))


def test_moving_slots_copies_no_store():
    plan = packs.Plan(list, 1, 512, 16384, 0, np.zeros(0))
    stores = streaming._empty_stores(tiny_model(), plan)
    (move,) = packs._moves(np.arange(5, 9))
    memory = streaming._move_slots.lower(stores, move).compile().memory_analysis()
    assert memory.temp_size_in_bytes < jax.tree.leaves(stores)[0].nbytes / 4
