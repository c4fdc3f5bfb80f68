"""Scoring and lm-eval tasks, beside transformers and lm-eval's `hf` backend.

    python benchmarks/evaluate.py HuggingFaceTB/SmolLM2-135M-Instruct --data DATA --limit 20 --generation-limit 8
    python benchmarks/evaluate.py config.json --tokenizer FOLDER --data DATA

A config file gets random weights, the same on both sides. DATA holds the files that local_tasks.py names. The parts:

    head       the memory that scoring takes with a large vocabulary
    scoring    rows that share no prefix
    truthfulqa, mmlu, gsm8k
               the time that each backend takes to answer the task's requests, tokenizing included
    agreement  each request's result and each metric, on all four tasks; meant for --dtype float32
"""

import argparse
import dataclasses
import functools
import json
import logging
import os
import statistics
import time
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the device
os.environ.setdefault("HF_DATASETS_OFFLINE", "1")
os.environ.setdefault("TQDM_DISABLE", "1")

import jax
import numpy as np
import torch
import transformers

import combs_jax as cj
from combs_jax.convert.loading import describe
from combs_jax.convert.names import layout
from combs_jax.model.logprobs import token_logprobs

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
PARTS = ["head", "scoring", "truthfulqa", "mmlu", "gsm8k", "agreement"]
report = functools.partial(print, flush=True)


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def warm_seconds(function, repeats):
    return statistics.median(timed(function)[0] for _ in range(repeats))


def largest_difference(ours, theirs):
    return float(np.max(np.abs(np.array(ours) - theirs) / np.abs(theirs)))


def verdict(difference, dtype):
    limit = 1e-3 if dtype == "float32" else 0.1  # in bfloat16, transformers rounds its log-probabilities too
    return f"largest relative difference {difference:.1e} ({'ok' if difference < limit else 'WRONG'})"


def load_models(args):
    """Our params and a transformers model, with the same weights."""
    dtype = getattr(torch, args.dtype)
    if not Path(args.model).is_file():
        peer = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        return cj.load(args.model, dtype=args.dtype), peer.to(DEVICE).eval()
    spec, info = describe(args.model)
    params = dataclasses.replace(cj.init_params(spec, jax.random.key(0), dtype=args.dtype), info=info)
    config = transformers.AutoConfig.for_model(**json.loads(Path(args.model).read_text("utf-8")))
    with torch.device(DEVICE):
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    ours, theirs = jax.block_until_ready(params).named(), peer.state_dict()
    for name, paths in layout(spec, info.family).items():
        theirs[name].copy_(torch.cat([torch.from_dlpack(ours[path]) for path in paths]))
    return params, peer


def head_memory(args):
    """A one-layer model, so that nearly all of the memory is the head's. It runs first: a peak cannot be reset."""
    tokens, vocab, hidden = args.head_shape
    spec = cj.ArchSpec(vocab, hidden, 256, 2, 1, 128, (cj.LayerSpec(cj.Rope(1e4, 128)),), "tied", logit_softcap=30.0)
    params = cj.init_params(spec, jax.random.key(0), dtype=args.dtype)
    ids = np.random.default_rng(0).integers(0, vocab, tokens)
    shapes = jax.ShapeDtypeStruct((tokens, hidden), np.float32), jax.ShapeDtypeStruct((tokens,), np.int32)
    (result,) = cj.score(params, [(ids[:1], ids[1:])])
    stats = jax.local_devices()[0].memory_stats()
    program = jax.jit(token_logprobs, static_argnums=1).lower(params, spec, *shapes).compile()
    want = np.asarray(jax.nn.log_softmax(cj.forward(params, ids[None, :16])[0][0]))[np.arange(16), ids[1:17]]
    peak = (
        f"; the process's peak, with weights and compiling, {stats['peak_bytes_in_use'] / 1e9:.2f} GB" if stats else ""
    )
    report(
        f"head, {tokens:,} tokens x {vocab:,}: {program.memory_analysis().temp_size_in_bytes / 1e9:.2f} GB of "
        f"temporaries, where all logits take {tokens * vocab * 4 / 1e9:.1f} GB{peak}; "
        f"{verdict(largest_difference(result.token_logprobs[:16], want), args.dtype)}"
    )


def scoring(args, params, peer):
    tokens = np.random.default_rng(0).integers(0, params.spec.vocab_size, args.scoring_shape)
    pairs = [(row[:1], row[1:]) for row in tokens.tolist()]

    def ours():
        return [result.logprob for result in cj.score(params, pairs)]

    @torch.inference_mode()
    def theirs():
        ids = torch.tensor(tokens, device=DEVICE)
        logprobs = peer(ids, use_cache=False).logits.log_softmax(-1, dtype=torch.float32)
        return logprobs[:, :-1].gather(2, ids[:, 1:, None]).sum((1, 2)).tolist()

    (first, got), want = timed(ours), theirs()
    speed, peer_speed = (tokens.size / warm_seconds(function, 3 * args.repeats) for function in (ours, theirs))
    report(
        f"scoring, {tokens.shape[0]} x {tokens.shape[1]:,}: {speed:,.0f} tok/s (first call {first:.1f} s); "
        f"transformers {peer_speed:,.0f} tok/s; {speed / peer_speed:.2f}x; "
        f"{verdict(largest_difference(got, want), args.dtype)}"
    )


def backends(args, params, peer):
    """Our backend, and a function from a batch size to lm-eval's own."""
    from lm_eval.models.huggingface import HFLM

    from combs_jax.evaluation.harness import CombsLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    source = args.tokenizer or args.model
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ours = CombsLM(params, source, max_length=args.max_length)
    return ours, lambda size: HFLM(peer, tokenizer=tokenizer, batch_size=size, max_length=ours.max_length)


def similarity(ours, theirs, dtype):
    if isinstance(ours[0], str):
        opening = sum(a[:20] == b[:20] for a, b in zip(ours, theirs, strict=True))
        whole = sum(a == b for a, b in zip(ours, theirs, strict=True))
        return f"{whole} of {len(ours)} texts are equal, {opening} in their first 20 characters"
    return verdict(largest_difference(*(np.array(r).reshape(len(r), -1)[:, 0] for r in (ours, theirs))), dtype)


def task_speed(args, name, ours, make_peer):
    from local_tasks import task_requests

    generates = name == "gsm8k"
    requests = task_requests(name, args.data, args.generation_limit if generates else args.limit, args.max_new_tokens)
    method = requests[0].request_type
    jax.clear_caches()
    cold, got = timed(getattr(ours, method), requests)
    warm = warm_seconds(lambda: getattr(ours, method)(requests), 1 if generates else args.repeats)
    report(f"{name}, {len(requests):,} requests: {warm:.2f} s, or {cold:.2f} s with compilation")
    times = {}
    for size in args.peer_generation_batch_sizes if generates else args.peer_batch_sizes:
        answer = functools.partial(getattr(make_peer(size), method), disable_tqdm=True)
        try:
            if not times:  # a warm-up
                answer(task_requests(name, args.data, 2, 4))
            times[size], want = timed(answer, requests)
            report(f"  hf at batch size {size}: {times[size]:.2f} s; {similarity(got, want, args.dtype)}")
        except torch.OutOfMemoryError:
            report(f"  hf at batch size {size}: out of memory")
        torch.cuda.empty_cache()
    if times:
        best = min(times.values())
        report(f"  {best / warm:.1f}x hf's best, or {best / cold:.1f}x with compilation")


def agreement(args, ours, make_peer):
    from local_tasks import TASKS, metrics, responses, run_task

    for name in TASKS:
        limit = {"gsm8k": args.generation_limit, "wikitext": args.document_limit}.get(name, args.limit)
        peer = make_peer(1 if name == "wikitext" else args.peer_batch_sizes[0])
        got, want = (run_task(model, name, args.data, limit, args.max_new_tokens) for model in (ours, peer))
        answers = responses(got)
        report(f"{name}, {len(answers):,} requests: {similarity(answers, responses(want), args.dtype)}")
        for metric, value in metrics(got).items():
            report(f"  {metric}: {value:.6f}; hf {metrics(want)[metric]:.6f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id, a folder, or a config file for random weights")
    parser.add_argument("--tokenizer", help="a folder; needed for tasks with a config file")
    parser.add_argument("--data", help="the folder of task data")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:-1])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--limit", type=int, default=150, help="questions of each multiple-choice task")
    parser.add_argument("--generation-limit", type=int, default=128, help="questions of GSM8K")
    parser.add_argument("--document-limit", type=int, default=2, help="articles of WikiText")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--max-length", type=int, default=2048)
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--peer-generation-batch-sizes", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--scoring-shape", type=int, nargs=2, default=[4, 2048], metavar=("ROWS", "TOKENS"))
    parser.add_argument("--head-shape", type=int, nargs=3, default=[32768, 262208, 1152], help="tokens, vocab, hidden")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    tasks = [part for part in args.parts if part not in ("head", "scoring")]
    if tasks and (not args.data or (Path(args.model).is_file() and not args.tokenizer)):
        parser.error("tasks need --data, and with a config file also --tokenizer")

    report(f"{args.model}, {args.dtype}, on {jax.local_devices()[0].device_kind}, JAX {jax.__version__}")
    if "head" in args.parts:
        head_memory(args)
    if args.parts == ["head"]:
        return
    params, peer = load_models(args)
    if "scoring" in args.parts:
        scoring(args, params, peer)
        torch.cuda.empty_cache()
    for part in tasks:
        if part == "agreement":
            agreement(args, *backends(args, params, peer))
        else:
            task_speed(args, part, *backends(args, params, peer))


if __name__ == "__main__":
    main()
