"""Every headline figure for this machine, through the public calls, beside transformers.

python benchmarks/speed.py

On a GPU: random weights with the shapes of Llama-3.1-8B and Llama-3.2-1B, each model in a process of its own. Without
one: SmolLM2-135M-Instruct. `--only` picks models.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import common
import evaluate
import generate
import jax
import numpy as np
from common import medians, report, timed

import combs_jax as cj
from combs_jax.cli.workloads import random_prompts

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A name: the model, its packing, the batch sizes to decode at, and its other rows.
MODELS = {
    "8B": ("8B", None, [1, 64], ["loop", "scoring"]),
    "8B-q8_0": ("8B", "q8_0", [1], []),
    "1B": ("1B", None, [1, 64], ["loop", "scoring"]),
    "8B-q4_k_m": ("8B", "q4_k_m", [1, 16, 64], ["prefill"]),
    "1B-q4_k_m": ("1B", "q4_k_m", [1], []),
    "cpu": (SMOL, None, [1, 16], ["prefill", "start"]),
}
PEER_START = """
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
inputs = tokenizer.apply_chat_template([{"role": "user", "content": sys.argv[2]}], add_generation_prompt=True,
                                       return_tensors="pt", return_dict=True)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1]))
"""


def prefill(args, params, peer):
    length = 512 if peer else 2048
    tokens = random_prompts(params, 1, length)

    def ours():
        return np.asarray(cj.prefill(params, tokens, cj.init_cache(params, 1, length), donate=True)[0])

    calls = [ours, functools.partial(peer.generate, tokens.tolist(), 1)] if peer else [ours]
    (first, logits), *_ = [timed(call) for call in calls]
    seconds, *theirs = medians(calls, 3 * args.repeats)
    beside = "".join(f"; transformers {length / one:,.0f} tok/s, {one / seconds:.2f}x" for one in theirs)
    checked = common.token_verdict(params, tokens[0], logits.argmax(-1))
    report(f"prefill, {length:,}: {length / seconds:,.0f} tok/s{beside}; first call {first:.1f} s; {checked}")


def loop(args, params, _):
    """A researcher's own greedy loop over `forward`, which keeps its cache of 1,024 slots a value."""
    prompt = random_prompts(params, 1, args.context)
    logits, filled = cj.prefill(params, prompt, cj.init_cache(params, 1, 1024))

    def run(read):
        tokens, cache = [read(logits.argmax(-1)[:, None])], filled
        for _ in range(args.steps):
            step_logits, cache = cj.forward(params, tokens[-1], cache)
            tokens.append(read(step_logits.argmax(-1)))
        jax.block_until_ready(tokens[-1])
        return tokens

    runs = [functools.partial(run, read) for read in (lambda token: token, np.asarray)]
    for name, one in zip(("Python loop over forward", "  reading each token"), runs, strict=True):
        checked = common.token_verdict(params, prompt[0], [token.item() for token in one()])
        report(f"{name}: {args.steps / medians([one], args.repeats)[0]:,.1f} tok/s; {checked}")


def start(args, *_):
    """From the start of a process to its first token."""
    prompt = "What is the capital of France?"
    ours = [sys.executable, "-m", "combs_jax", "generate", args.model, prompt, "--max-new-tokens", "1"]
    with tempfile.TemporaryDirectory() as folder:

        def run(command, cold=False):
            if cold:
                shutil.rmtree(f"{folder}/cache", ignore_errors=True)
            settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
            subprocess.run(command, env=settings, check=True, capture_output=True)

        calls = [(ours, True), (ours,), ([sys.executable, "-c", PEER_START, args.model, prompt],)]
        cold, cached, theirs = medians([functools.partial(run, *call) for call in calls], args.repeats)
    report(f"start to first token: {cold:.1f} s, or {cached:.1f} s with the compile cache; transformers {theirs:.1f} s")


def measure(name, repeats):
    model, mix, batches, rows = MODELS[name]
    args = SimpleNamespace(model=common.source(model), dtype="bfloat16", batches=batches, repeats=repeats)
    args.context, args.steps, args.scoring_shape = 512, 128, (4, 2048)
    params = common.load_params(args.model, mix=mix)
    report(f"\n{name}: {params} on {params.final_norm.device.device_kind}")
    peer = None if mix else generate.Peer(common.load_peer(args.model, params=params))
    generate.decode(args, params, peer)
    for row in rows:
        if row == "scoring":
            evaluate.scoring(args, params, peer.model)
        else:
            {"prefill": prefill, "loop": loop, "start": start}[row](args, params, peer)
    common.report_peak()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=MODELS)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    names = args.only or [name for name in MODELS if (name == "cpu") != bool(shutil.which("nvidia-smi"))]
    if len(names) == 1:
        return measure(names[0], args.repeats)
    for name in names:  # JAX never returns device memory
        subprocess.run([sys.executable, __file__, "--only", name, "--repeats", str(args.repeats)], check=True)


if __name__ == "__main__":
    main()
