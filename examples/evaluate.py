"""A small evaluation: multiple choice, perplexity, the cost of quantizing, and a search by embeddings.

python examples/evaluate.py [MODEL]
"""

import argparse

import numpy as np

import combs_jax as cj

EXAMPLES = "Q: What do bees make?\nA: Honey\n\nQ: What is the capital of Japan?\nA: Tokyo\n\n"
QUESTIONS = {
    "What is the capital of France?": ["Lyon", "Paris", "Rome"],
    "What does water become when it freezes?": ["Ice", "Steam", "Salt"],
    "Which planet is closest to the sun?": ["Neptune", "Saturn", "Mercury"],
}
SENTENCES = [
    "The river rose after three days of rain, and the lower fields were under water by morning.",
    "She mixed flour, butter and sugar, and left the dough to rest while the oven warmed.",
    "The train was late, so we waited on the platform and watched the departures board.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()
params, tokenizer = cj.load(args.model), cj.load_tokenizer(args.model)

# One call for everything: the examples are computed once, and each question once.
pairs = [(f"{EXAMPLES}Q: {question}\nA:", f" {choice}") for question in QUESTIONS for choice in QUESTIONS[question]]
logprobs = np.reshape([result.logprob for result in cj.score(params, pairs, tokenizer=tokenizer)], (len(QUESTIONS), -1))
for (question, choices), row in zip(QUESTIONS.items(), logprobs, strict=True):
    print(f"{question} {choices[row.argmax()]} ({row.max():.2f} nats)")

result = cj.perplexity(params, SENTENCES, tokenizer=tokenizer)
print(f"perplexity {result.per_token:.1f} a token, {result.bits_per_byte:.2f} bits a byte")

change = cj.compare(params, cj.quantize(params, "q8_0"), SENTENCES, tokenizer=tokenizer)
print(f"Q8_0: KL divergence {change.kl_divergence:.4f}, the same first choice at {change.top1_agreement:.0%} of tokens")

query = "A recipe for baking biscuits at home."
vectors = cj.sentence_embeddings(params, [query, *SENTENCES], tokenizer=tokenizer, normalize=True)
print(f"nearest to {query!r}: {SENTENCES[(vectors[1:] @ vectors[0]).argmax()]}")
