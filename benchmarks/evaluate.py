"""Scoring and lm-eval tasks, beside transformers and lm-eval's `hf` backend.

    python benchmarks/evaluate.py HuggingFaceTB/SmolLM2-135M-Instruct --data DATA --limit 20 --generation-limit 8
    python benchmarks/evaluate.py 8B --tokenizer FOLDER --data DATA

A config file, 8B or 1B gets random weights, the same on both sides. DATA holds the files that local_tasks.py names.

    head       the memory that scoring takes with a large vocabulary
    scoring    rows that share no prefix
    truthfulqa, mmlu, gsm8k
               the time that each backend takes to answer the task's requests, tokenizing included
    agreement  each request's result and each metric, on all four tasks; meant for --dtype float32
"""

import argparse
import functools
import json
import logging
import shutil
from pathlib import Path

import common
import jax
import numpy as np
from common import logprob_verdict, medians, report, timed

import combs_jax as cj
from combs_jax.model.logprobs import token_logprobs

PARTS = ["head", "scoring", "truthfulqa", "mmlu", "gsm8k", "agreement"]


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
        f"{logprob_verdict(result.token_logprobs[:16], want, args.dtype)}"
    )


def scoring(args, params, peer):
    import torch

    tokens = np.random.default_rng(0).integers(0, params.spec.vocab_size, args.scoring_shape)
    pairs = [(row[:1], row[1:]) for row in tokens.tolist()]

    def ours():
        return [result.logprob for result in cj.score(params, pairs)]

    @torch.inference_mode()
    def theirs():
        ids = torch.tensor(tokens, device=peer.device)
        logprobs = peer(ids, use_cache=False).logits.log_softmax(-1, dtype=torch.float32)
        return logprobs[:, :-1].gather(2, ids[:, 1:, None]).sum((1, 2)).tolist()

    (first, got), want = timed(ours), theirs()
    speed, peer_speed = (tokens.size / medians([function], 3 * args.repeats)[0] for function in (ours, theirs))
    report(
        f"scoring, {tokens.shape[0]} x {tokens.shape[1]:,}: {speed:,.0f} tok/s (first call {first:.1f} s); "
        f"transformers {peer_speed:,.0f} tok/s; {speed / peer_speed:.2f}x; "
        f"{logprob_verdict(got, want, args.dtype)}"
    )


def widened(folder, size, copy):
    """A copy of a BPE tokenizer, filled up to a random model's vocabulary with tokens that no text gives."""
    pipeline = json.loads((backend := cj.load_tokenizer(folder).backend).to_str())
    pipeline["model"]["vocab"] |= {f"<{index}>": index for index in range(backend.get_vocab_size(), size)}
    shutil.copy(Path(folder, "tokenizer_config.json"), copy)
    Path(copy, "tokenizer.json").write_text(json.dumps(pipeline))
    return copy


def our_backend(args, params):
    from combs_jax.evaluation.harness import CombsLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    return CombsLM(params, args.tokenizer or args.model, max_length=args.max_length)


def hf_backend(args, peer, batch_size):
    import transformers
    from lm_eval.models.huggingface import HFLM

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer or args.model)
    return HFLM(peer, tokenizer=tokenizer, batch_size=batch_size, max_length=args.max_length)


def similarity(ours, theirs, dtype):
    if isinstance(ours[0], str):
        opening = sum(a[:20] == b[:20] for a, b in zip(ours, theirs, strict=True))
        whole = sum(a == b for a, b in zip(ours, theirs, strict=True))
        return f"{whole} of {len(ours)} texts are equal, {opening} in their first 20 characters"
    return logprob_verdict(*(np.array(r).reshape(len(r), -1)[:, 0] for r in (ours, theirs)), dtype)


def requests_of(args, name):
    from local_tasks import task_requests

    return task_requests(name, args.data, args.generation_limit if name == "gsm8k" else args.limit, args.max_new_tokens)


def hf_speed(args, name, peer):
    """The seconds and answers of lm-eval's own backend at its best batch size, or None if none fits."""
    import torch
    from local_tasks import task_requests

    requests, runs = requests_of(args, name), []
    for size in args.peer_generation_batch_sizes if name == "gsm8k" else args.peer_batch_sizes:
        answer = functools.partial(getattr(hf_backend(args, peer, size), requests[0].request_type), disable_tqdm=True)
        try:
            if not runs:  # a warm-up
                answer(task_requests(name, args.data, 2, 4))
            runs.append(timed(answer, requests))
            report(f"{name}, hf at batch size {size}: {runs[-1][0]:.2f} s")
        except torch.OutOfMemoryError:
            report(f"{name}, hf at batch size {size}: out of memory")
        common.release_torch_memory()
    return min(runs, default=None)


def task_speed(args, name, ours, theirs):
    requests = requests_of(args, name)
    answer = functools.partial(getattr(ours, requests[0].request_type), requests)
    jax.clear_caches()
    cold, got = timed(answer)
    (warm,) = medians([answer], 1 if name == "gsm8k" else args.repeats)
    report(f"{name}, {len(requests):,} requests: {warm:.2f} s, or {cold:.2f} s with compilation")
    if theirs:
        best, want = theirs
        checked = similarity(got, want, args.dtype)
        report(f"  {best / warm:.1f}x hf's best, or {best / cold:.1f}x with compilation; {checked}")


def agreement(args, ours, peer):
    from local_tasks import TASKS, metrics, responses, run_task

    for name in TASKS:
        limit = {"gsm8k": args.generation_limit, "wikitext": args.document_limit}.get(name, args.limit)
        hf = hf_backend(args, peer, 1 if name == "wikitext" else args.peer_batch_sizes[0])
        got, want = (run_task(model, name, args.data, limit, args.max_new_tokens) for model in (ours, hf))
        answers = responses(got)
        report(f"{name}, {len(answers):,} requests: {similarity(answers, responses(want), args.dtype)}")
        for metric, value in metrics(got).items():
            report(f"  {metric}: {value:.6f}; hf {metrics(want)[metric]:.6f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=common.source, help=common.MODEL_HELP)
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
    params = common.load_params(args.model, args.dtype)
    if args.tokenizer:
        args.tokenizer = widened(args.tokenizer, params.spec.vocab_size, common.scratch_folder())
    peer = common.load_peer(args.model, args.dtype, params)
    if "scoring" in args.parts:
        scoring(args, params, peer)
    if "agreement" in args.parts:
        agreement(args, our_backend(args, params), peer)
    # JAX never returns device memory, so transformers has all its runs first, and is gone before ours.
    theirs = {name: hf_speed(args, name, peer) for name in tasks if name != "agreement"}
    del peer
    common.release_torch_memory()
    for name, best in theirs.items():
        task_speed(args, name, our_backend(args, params), best)


if __name__ == "__main__":
    main()
