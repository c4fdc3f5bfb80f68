"""Activation patching: at which layer and token does the model hold the fact that it recalls?

python examples/activation_patching.py [MODEL] --plot activation_patching.png
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import combs_jax as cj

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--plot", default="activation_patching.png")
args = parser.parse_args()

params, tokenizer = cj.load(args.model), cj.load_tokenizer(args.model)
clean, corrupt = (tokenizer.encode(f"The capital of {country} is the city of") for country in ("France", "Italy"))
right, wrong = (tokenizer.encode(city, add_special_tokens=False)[0] for city in (" Paris", " Rome"))
if len(clean) != len(corrupt):
    parser.error("this tokenizer gives the two prompts different lengths, so their positions do not line up")


def preference(params, tokens):
    logits, _ = cj.prefill(params, [tokens])
    return logits[0, right] - logits[0, wrong]


@jax.jit  # the layer and the position are data, so the whole sweep is one program
def sweep_positions(params, run, layer):
    def restored(position):
        return preference(cj.patch(params, {"layers.*.resid": run.at(position, layers=layer)}), corrupt)

    return jax.vmap(restored)(jnp.arange(len(clean)))


run = cj.capture(params, [clean], "layers.*.resid")
high, low = float(run.logits[0, -1, right] - run.logits[0, -1, wrong]), float(preference(params, corrupt))
recovered = (np.stack([sweep_positions(params, run, layer) for layer in range(len(params.layers))]) - low) / (
    high - low
)

labels = [tokenizer.decode([token]) for token in clean]
figure, axes = plt.subplots(layout="constrained")
image = axes.imshow(recovered, cmap="RdBu", vmin=-1, vmax=1, origin="lower", aspect="auto")
axes.set_xticks(range(len(clean)), labels)
axes.set(xlabel="restored token", ylabel="layer", title="Restoring the residual stream of the clean prompt")
figure.colorbar(image, label="share of the logit difference recovered")
figure.savefig(args.plot)

print(f"Paris over Rome: {high:.2f} on the clean prompt, {low:.2f} on the corrupt one")
for layer, row in enumerate(recovered):
    print(f"layer {layer:2}: {labels[row.argmax()]!r} recovers {row.max():.0%}")
