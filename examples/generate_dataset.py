"""Answers a whole dataset in one call: several samples of each question behind shared examples, then a vote.

python examples/generate_dataset.py [MODEL]
"""

import argparse
from collections import Counter

import combs_jax as cj

SAMPLES = 4
EXAMPLES = "Country: Japan\nCapital: Tokyo\n\nCountry: Kenya\nCapital: Nairobi\n\n"
CAPITALS = {"France": "Paris", "Italy": "Rome", "Egypt": "Cairo", "Peru": "Lima"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()
params, tokenizer = cj.load(args.model), cj.load_tokenizer(args.model)

# No batch size to choose: the list may hold thousands of prompts of any lengths.
prompts = [f"{EXAMPLES}Country: {country}\nCapital:" for country in CAPITALS]
options = {"temperature": 0.7, "top_p": 0.9, "seed": 0, "n": SAMPLES, "stop": ["\n"]}
results = cj.generate(params, prompts, tokenizer=tokenizer, max_new_tokens=8, **options)

votes = [Counter() for _ in prompts]
for result in results:
    votes[result.index][result.text.strip()] += 1
for (country, capital), counted in zip(CAPITALS.items(), votes, strict=True):
    ((answer, count),) = counted.most_common(1)
    print(f"{country}: {answer} ({count} of {SAMPLES} samples; {'right' if answer == capital else 'wrong'})")
