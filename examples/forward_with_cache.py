"""A greedy loop over `forward`, and two continuations that branch from one cache.

python examples/forward_with_cache.py [MODEL]
"""

import sys

import combs_jax as cj

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
params, tok = cj.load(source), cj.load_tokenizer(source)

opening = "The capital of"
_, shared = cj.forward(params, [tok.encode(opening)], cj.init_cache(params, batch=1, max_len=64))

for words in (" France is", " Japan is"):
    # A cache is a value: `shared` is the same after this call, so each branch starts from it.
    logits, cache = cj.forward(params, [tok.encode(words, add_special_tokens=False)], shared)
    tokens = []
    for _ in range(8):
        tokens.append(int(logits[0, -1].argmax()))
        logits, cache = cj.forward(params, [tokens[-1:]], cache, donate=True)  # nothing needs the old one again
    print(opening + words + tok.decode(tokens))
