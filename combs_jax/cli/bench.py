"""`combs-jax bench`: the speed of a checkpoint, or of a config's shapes with random weights."""

import argparse
import json
from pathlib import Path

import jax

from combs_jax.cli import workloads
from combs_jax.cli.options import add_model_arguments, load_params, make_mesh
from combs_jax.convert import load_spec
from combs_jax.errors import whole_number
from combs_jax.params import Params, init_params
from combs_jax.quantization import random_quantized
from combs_jax.sharding import shard
from combs_jax.weights import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--quant", help="time random packed weights of the model's shapes: q4_k_m, q8_0, q4_0, ...")
    parser.add_argument("--batch", type=int, nargs="+", default=[1], help="batch sizes to decode at (default: 1)")
    parser.add_argument("--context", type=int, default=512, help="tokens before decoding starts (default: 512)")
    parser.add_argument("--steps", type=int, default=128, help="tokens to decode (default: 128)")
    parser.add_argument("--prefill", type=int, nargs="*", default=[512], help="lengths to prefill (default: 512)")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, of which the median counts (default: 3)")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")


def _params(args: argparse.Namespace) -> Params:
    if not args.quant and Path(args.model).suffix != ".json":
        return load_params(args)
    spec, key, mesh = load_spec(args.model, revision=args.revision), jax.random.key(0), make_mesh(args.mesh)
    params = (
        random_quantized(spec, key, args.quant, args.dtype) if args.quant else init_params(spec, key, dtype=args.dtype)
    )
    return params if mesh is None else shard(params, mesh)


def run(args: argparse.Namespace) -> None:
    for name in ("batch", "context", "steps", "prefill", "repeats"):
        for value in jax.tree.leaves(getattr(args, name)):
            whole_number(f"--{name}", value, 1)
    params, device = jax.block_until_ready(_params(args)), jax.local_devices()[0]
    if not args.json:
        print(f"{params} on {device.device_kind}, JAX {jax.__version__}", flush=True)
    jobs = [workloads.decoding(params, batch, args.context, args.steps) for batch in args.batch]
    for job in [*jobs, *(workloads.prefilling(params, length) for length in args.prefill)]:
        first, seconds = job.warm_up(), job.median_seconds(args.repeats)
        speed, traffic = job.tokens / seconds, workloads.streamed_bytes(params) * job.passes / seconds
        peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
        if args.json:
            figures = {"tokens_per_second": speed, "weight_bytes_per_second": traffic, "first_call_seconds": first}
            print(json.dumps({"work": job.name, **figures, "peak_bytes": peak}), flush=True)
        else:
            memory = f"; peak memory {format_bytes(peak)}" if peak else ""
            rates = f"{speed:,.0f} tok/s, {format_bytes(traffic)}/s of weights"
            print(f"{job.name}: {rates}; first call {first:.1f} s{memory}", flush=True)
