"""Steering: add the difference between two sets of prompts to the residual stream while generating.

python examples/steering.py [MODEL]
"""

import argparse

import combs_jax as cj
from combs_jax.research import steer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--prompt", default="Yesterday I went out, and")
parser.add_argument("--strengths", type=float, nargs="+", default=[0, 0.5, 1])
args = parser.parse_args()

params, tokenizer = cj.load(args.model), cj.load_tokenizer(args.model)
name = f"layers.{len(params.layers) // 2}.resid"


def mean_state(topics):
    """The residual stream at the last token of a sentence about each topic, averaged."""
    tokens, mask = cj.pad([tokenizer.encode(f"I like to talk about {topic}") for topic in topics])
    run = cj.capture(params, tokens, name, mask=mask, logits=False)
    return run[name][run.at(-1).chosen].mean(0)


direction = mean_state(["the ocean", "the sea", "waves", "whales"]) - mean_state(["work", "the news", "it", "things"])

for strength in args.strengths:  # the vector is data, so a new strength compiles nothing
    steered = cj.patch(params, {name: steer(strength * direction, start=1)})
    (result,) = cj.generate(steered, [args.prompt], tokenizer=tokenizer, max_new_tokens=24)
    print(f"strength {strength}: {result.text!r}")
