"""Multiple choice on a mesh: `model` splits the weights, and `data` splits the questions.

python examples/sharded_evaluation.py [MODEL]
JAX_NUM_CPU_DEVICES=8 python examples/sharded_evaluation.py  # on simulated devices
"""

import argparse
import math

import jax
import numpy as np

import combs_jax as cj

CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()

split = math.gcd(jax.device_count(), 2)
mesh = jax.make_mesh((jax.device_count() // split, split), ("data", "model"))
params, tokenizer = cj.load(args.model, mesh=mesh), cj.load_tokenizer(args.model)
held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(params))
print(f"{params}; {held / 1e6:,.0f} MB on each device of {dict(mesh.shape)}")

cities = list(CAPITALS.values())
pairs = [(f"The capital of {country} is", f" {city}") for country in CAPITALS for city in cities]
scores = cj.score(params, pairs, tokenizer=tokenizer)
for country, row in zip(CAPITALS, np.reshape([one.logprob for one in scores], (len(CAPITALS), -1)), strict=True):
    print(f"{country}: {cities[row.argmax()]} ({row.max():.2f} nats)")
