"""The logit lens: what each layer would predict if the model stopped there.

python examples/logit_lens.py [MODEL] --plot logit_lens.png
"""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np

import combs_jax as cj
from combs_jax.research import final_norm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--prompt", default="The Eiffel Tower stands in the city of")
parser.add_argument("--plot", default="logit_lens.png")
args = parser.parse_args()

params, tokenizer = cj.load(args.model), cj.load_tokenizer(args.model)
tokens = tokenizer.encode(args.prompt)

run = cj.capture(params, [tokens], "layers.*.resid", logits=False)
logits = cj.unembed(params, final_norm(params, run["layers.*.resid"][:, 0]))  # [layers, seq, vocab]
best, confidence = np.asarray(logits.argmax(-1)), np.asarray(jax.nn.softmax(logits).max(-1))

plt.rcParams["text.parse_math"] = False  # a token may hold a dollar sign
figure, axes = plt.subplots(figsize=(2 + len(tokens), 2 + len(best) / 4), layout="constrained")
image = axes.imshow(confidence, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
for (layer, column), token in np.ndenumerate(best):
    color = "white" if confidence[layer, column] > 0.6 else "black"
    axes.text(column, layer, ascii(tokenizer.decode([token]))[1:-1], ha="center", va="center", size=7, color=color)
axes.set_xticks(range(len(tokens)), [tokenizer.decode([token]) for token in tokens])
axes.set(xlabel="input token", ylabel="layer", title="Each layer's prediction of the next token")
figure.colorbar(image, label="probability")
figure.savefig(args.plot)

for layer, (token, probability) in enumerate(zip(best[:, -1], confidence[:, -1], strict=True)):
    print(f"layer {layer:2}: {tokenizer.decode([token])!r} ({probability:.2f})")
