"""Fine-tuning a packed model with LoRA and optax, and writing the adapter as a PEFT folder.

python examples/lora.py [MODEL] --steps 10 --out adapter
"""

import argparse

import jax
import optax

import combs_jax as cj
from combs_jax.research import lora_factors, remat, with_factors

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--out", help="a new folder for the adapter")
args = parser.parse_args()

tokenizer = cj.load_tokenizer(args.model)
params = cj.quantize(cj.load(args.model), "q4_0")
params = remat(cj.add_lora(params, jax.random.key(0), rank=8, targets=["q", "v"]))

facts = ["The capital of Zembla is Onhava.", "The river of Zembla is the Kron.", "The coin of Zembla is the crown."]
tokens, mask = cj.pad([tokenizer.encode(fact) for fact in facts])
optimizer = optax.adam(3e-3)


@jax.jit  # params is an argument: a closure would compile the weights into the program
def train_step(params, factors, state, tokens, mask):
    loss, gradients = jax.value_and_grad(lambda f: cj.loss(with_factors(params, f), tokens, mask=mask))(factors)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(factors, updates), state, loss


factors = lora_factors(params)
state = optimizer.init(factors)
for step in range(args.steps):
    factors, state, loss = train_step(params, factors, state, tokens, mask)
    print(f"step {step}: loss {loss:.3f}", flush=True)

if args.out:
    cj.save_lora(with_factors(params, factors), args.out, base_model=args.model)
