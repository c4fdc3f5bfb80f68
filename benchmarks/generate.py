"""Generation through `generate`, beside transformers.

    python benchmarks/generate.py 8B --parts decode mixed sampling paged
    python benchmarks/generate.py HuggingFaceTB/SmolLM2-135M-Instruct --parts ngram int8 --data DATA

A config file, 8B or 1B gets random weights. The parts:

    decode    tokens a second from 512 tokens of context: the difference between a long and a short call
    mixed     requests with prompts of 32-1,024 tokens and answers of 16-512, against `generate` and `generate_batch`
    sampling  the share of a step that each kind of sampling adds to greedy decoding
    paged     a paged against a contiguous cache
    ngram     speculation on an editing task and on open-ended text; needs a real model
    int8      perplexity with an int8 cache; needs a real model, and wikitext2-test.txt in DATA
"""

import argparse
import functools
import logging
import time
from pathlib import Path

import common
import jax
import numpy as np
from common import medians, report, timed
from common import token_verdict as verdict

import combs_jax as cj

PARTS = ["decode", "mixed", "sampling", "paged", "ngram", "int8"]
SAMPLERS = {
    "temperature": {"temperature": 1.0},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "all rules": {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1},
}
PASSAGE = (
    "The harbour town wakes early. By six the fishing boats are back, and the crews sort their catch on the quay while "
    "gulls circle overhead. The bakery on the corner opens at seven, and a queue forms for warm bread. Children walk "
    "to school along the sea wall, stopping to throw stones into the water. At noon the ferry arives from the islands, "
    "bringing visitors who wander through the narrow streets and buy postcards. In the evening the wind drops, the "
    "lamps come on one by one, and the old lighthouse begins its slow turn over the bay."
)
TASKS = {
    "edit": [f"Here is a text:\n\n{PASSAGE}\n\nRepeat the text exactly, but correct the spelling of 'arives'."],
    "open-ended": ["Write a short story about a robot who learns to paint.", "Explain why the sky is blue."],
}


class Peer:
    """A transformers model that decodes greedily and never stops early."""

    def __init__(self, model):
        import torch
        import transformers

        self.torch, self.transformers, self.model, self.device = torch, transformers, model, model.device.type
        self.model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)

    def generate(self, prompts, count, **options):
        """The number of steps taken."""
        ids, mask = (
            self.torch.tensor(part[:, ::-1].copy(), device=self.device).long()
            for part in cj.pad([prompt[::-1] for prompt in prompts])
        )
        result = self.model.generate(ids, attention_mask=mask, max_new_tokens=count, **options)
        return len(result[0].tolist()) - ids.shape[1]

    def in_batches(self, prompts, budgets, size, limit):
        """Seconds with requests sorted by their answers' lengths, as suits `generate` best, and how they were found."""
        order = np.argsort(budgets)[::-1]
        batches = [
            ([prompts[i] for i in order[at : at + size]], budgets[order[at]]) for at in range(0, len(order), size)
        ]
        self.generate(batches[0][0], 2)
        prefill, seconds, steps, begun = timed(self.generate, batches[0][0], 1)[0], 0.0, 0, 0
        for batch, count in batches:
            if seconds < limit:
                took, done = timed(self.generate, batch, count, max_time=limit - seconds + 2 * prefill)
                seconds, steps, begun = seconds + took, steps + done, begun + 1
        if (total := sum(count for _, count in batches)) == steps:
            return seconds, "measured"
        estimate = len(batches) * prefill + (seconds - begun * prefill) * total / steps
        return estimate, f"estimated from {steps:,} of {total:,} steps"

    def continuously(self, prompts, budgets, limit):
        """As `in_batches`, through the manager behind `generate_batch`, which alone takes a length for each request."""
        config = self.transformers.GenerationConfig(do_sample=False, max_new_tokens=max(budgets), eos_token_id=-1)
        memory = self.transformers.ContinuousBatchingConfig(max_memory_percent=0.8 if self.device == "cuda" else 0.05)
        options = {"generation_config": config, "continuous_batching_config": memory, "timeout": 10}
        with self.model.continuous_batching_context_manager(**options) as manager:
            manager.add_request(prompts[0][::-1], max_new_tokens=2)
            manager.get_result(timeout=60)
            start, tokens = time.perf_counter(), 0
            left = {manager.add_request(p, max_new_tokens=n) for p, n in zip(prompts, budgets, strict=True)}
            while left and time.perf_counter() - start < limit:
                if (result := manager.get_result(timeout=0.2)) is not None and result.is_finished():
                    left.discard(result.request_id)
                    tokens += len(result.generated_tokens)
                elif not manager.is_running():
                    break
            seconds = time.perf_counter() - start
            logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)  # it warns of each cancellation
            for request in left:
                manager.cancel_request(request)
        if left and seconds >= limit:
            return (
                seconds,
                f"a lower bound: stopped with {len(left)} requests and {sum(budgets) - tokens:,} tokens left",
            )
        if tokens != sum(budgets):
            raise RuntimeError(f"it gave {tokens:,} of {sum(budgets):,} tokens")
        return seconds, "measured"


def step_seconds(args, runs, steps=None):
    """The time of one step of each `run(count)`, over its own number of `steps` if those are given."""
    steps = steps or [args.steps] * len(runs)
    calls = [functools.partial(run, 8 + more) for run, count in zip(runs, steps, strict=True) for more in (0, count)]
    for call in calls:
        call()
    seconds = medians(calls, args.repeats)
    return [(after - before) / count for before, after, count in zip(seconds[::2], seconds[1::2], steps, strict=True)]


def decoder(args, params, batch, **options):
    """Random prompts, and a function that continues them by a number of tokens."""
    prompts = np.random.default_rng(batch).integers(0, params.spec.vocab_size, (batch, args.context)).tolist()
    options |= {"batch_size": batch, "ignore_eos": True, "seed": 0}
    return prompts, lambda count: cj.generate(params, prompts, max_new_tokens=count, **options)


def decode(args, params, peer):
    for batch in args.batches:
        prompts, run = decoder(args, params, batch)
        first, results = timed(run, 8 + args.steps)
        runs = [run, functools.partial(peer.generate, prompts)] if peer else [run]
        # On a GPU a quarter of the steps is enough for transformers, and only keeps its context shorter.
        fewer = args.steps // 4 if peer and peer.device == "cuda" else args.steps
        ours, *theirs = step_seconds(args, runs, [args.steps, fewer][: len(runs)])
        beside = "".join(f"transformers {batch / step:,.1f} tok/s, {step / ours:.2f}x; " for step in theirs)
        report(
            f"decode, batch {batch}: {batch / ours:,.1f} tok/s; {beside}first call {first:.1f} s; "
            f"{verdict(params, prompts[-1], results[-1].tokens)}"
        )


def mixed_requests(args):
    rng, vocab = np.random.default_rng(0), cj.load_spec(args.model).vocab_size
    lengths, budgets = (rng.integers(*bounds, args.requests, endpoint=True) for bounds in (args.prompts, args.answers))
    return [rng.integers(0, vocab, length).tolist() for length in lengths], budgets.tolist()


def mixed_peers(args, peer):
    """The least seconds that transformers takes."""
    (prompts, budgets), times = mixed_requests(args), []
    in_batches = functools.partial(peer.in_batches, limit=args.peer_seconds[0])
    ways = {f"generate, batch {size}": functools.partial(in_batches, size=size) for size in args.peer_batches}
    ways["generate_batch"] = functools.partial(peer.continuously, limit=args.peer_seconds[1])
    # Nearly every step has a new shape, and cuDNN's set-up for one takes several times as long as the step.
    peer.torch.backends.cuda.enable_cudnn_sdp(False)
    for name, way in ways.items():
        try:
            seconds, how = way(prompts, budgets)
            report(f"mixed, transformers' {name}: {seconds:.1f} s, {sum(budgets) / seconds:,.0f} tok/s ({how})")
            times.append(seconds)
        except Exception as error:  # out of memory, mostly; the other ways still count
            report(f"mixed, transformers' {name} failed: {type(error).__name__}: {str(error)[:200]}")
        common.release_torch_memory()
    peer.torch.backends.cuda.enable_cudnn_sdp(True)
    return min(times, default=None)


def mixed(args, params, best):
    prompts, budgets = mixed_requests(args)
    (first, _), (seconds, results) = (
        timed(cj.generate, params, prompts, max_new_tokens=budgets, ignore_eos=True) for _ in range(2)
    )
    assert [len(result.tokens) for result in results] == budgets
    checked = max(range(len(prompts)), key=lambda index: (len(prompts[index]) < 900, index))
    beside = f"{best / seconds:.1f}x transformers' best; " if best else ""
    report(
        f"mixed, {len(prompts)} requests: {seconds:.2f} s, {sum(budgets) / seconds:,.0f} tok/s; {beside}"
        f"first call {first:.1f} s; {verdict(params, prompts[checked], results[checked].tokens)}"
    )


def sampling(args, params):
    batch = max(args.batches)
    greedy, *steps = step_seconds(args, [decoder(args, params, batch, **one)[1] for one in ({}, *SAMPLERS.values())])
    for name, step in zip(SAMPLERS, steps, strict=True):
        report(
            f"sampling, batch {batch}, {name}: {step * 1e3:.3f} ms a step, {1 - greedy / step:.1%} of it over greedy"
        )
    prompts, run = decoder(args, params, batch, temperature=1.0, top_k=1)
    report(f"  with top_k=1, {verdict(params, prompts[-1], run(8)[-1].tokens)}")


def paged(args, params):
    batch = max(args.batches)
    (prompts, rows), (_, pages) = (decoder(args, params, batch, cache_kind=kind) for kind in ("contiguous", "paged"))
    contiguous, step = step_seconds(args, [rows, pages])
    report(
        f"paged, batch {batch}: {batch / step:,.0f} tok/s; contiguous {batch / contiguous:,.0f} tok/s; "
        f"{step / contiguous - 1:+.1%} a step; {verdict(params, prompts[-1], pages(8)[-1].tokens)}"
    )


def ngram(args, params):
    tokenizer = cj.load_tokenizer(args.model)
    for name, texts in TASKS.items():
        for text in texts:
            prompt = tokenizer.chat([{"role": "user", "content": text}])
            run = functools.partial(cj.generate, params, [prompt], max_new_tokens=args.steps)
            calls = [run, functools.partial(run, draft="ngram")]
            (plain,), (fast,) = (call() for call in calls)
            before, after = medians(calls, args.repeats)
            speeds = len(plain.tokens) / before, len(fast.tokens) / after
            same = "the same tokens" if plain == fast else verdict(params, prompt, fast.tokens)
            report(
                f"ngram, {name}, {len(fast.tokens)} tokens: {speeds[1]:.1f} tok/s, prefill included; "
                f"plain {speeds[0]:.1f} tok/s; {speeds[1] / speeds[0]:.2f}x; {same}"
            )


def int8(args, params):
    text = Path(args.data, "wikitext2-test.txt").read_text("utf-8")[: args.windows * 8192]
    windows = np.reshape(cj.load_tokenizer(args.model).encode(text)[: args.windows * 1024], (-1, 1, 1024))

    @jax.jit
    def loss(logits, ids):
        return -jax.nn.log_softmax(logits[0])[np.arange(1023), ids[0, 1:]].mean()

    def perplexity(dtype):
        cache = cj.init_cache(params, 1, 1024, dtype=dtype)
        return np.exp(np.mean([loss(cj.forward(params, ids, cache)[0], ids) for ids in windows]))

    plain, packed = perplexity(None), perplexity("int8")
    report(f"int8, {len(windows)} x 1,024 tokens: perplexity {packed:.3f} for {plain:.3f}, {packed / plain - 1:+.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", type=common.source, help=common.MODEL_HELP)
    add("--parts", nargs="+", choices=PARTS, default=PARTS[:4])
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    add("--mix", help="packs a config file's random weights, such as q4_k_m")
    add("--data", help="the folder with wikitext2-test.txt")
    add("--batches", type=int, nargs="+", default=[1, 64], help="sampling and paged take the largest")
    add("--context", type=int, default=512)
    add("--steps", type=int, default=128)
    add("--repeats", type=int, default=3)
    add("--requests", type=int, default=512)
    add("--prompts", type=int, nargs=2, default=[32, 1024], metavar=("LEAST", "MOST"))
    add("--answers", type=int, nargs=2, default=[16, 512], metavar=("LEAST", "MOST"))
    add("--windows", type=int, default=16)
    add("--no-peer", action="store_true", help="leave transformers out")
    add("--peer-batches", type=int, nargs="*", default=[128], help="of transformers' generate, on the mixed requests")
    add("--peer-seconds", type=float, nargs=2, default=[80, 20], help="at most, for its generate and generate_batch")
    args = parser.parse_args()

    # JAX never returns device memory, so transformers has its large run first, and is gone before ours.
    compared = not args.no_peer and {"decode", "mixed"} & set(args.parts)
    peer = Peer(common.load_peer(args.model, args.dtype)) if compared else None
    best = mixed_peers(args, peer) if peer and "mixed" in args.parts else None
    params = common.load_params(args.model, args.dtype, args.mix)
    report(f"{params} on {jax.local_devices()[0].device_kind}, JAX {jax.__version__}")
    if "decode" in args.parts:
        decode(args, params, peer)
    if peer:
        peer.model = None
        common.release_torch_memory()
    parts = {
        "mixed": functools.partial(mixed, best=best),
        "sampling": sampling,
        "paged": paged,
        "ngram": ngram,
        "int8": int8,
    }
    for name in args.parts:
        if name in parts:
            parts[name](args, params)
    common.report_peak()


if __name__ == "__main__":
    main()
