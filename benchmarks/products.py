"""The MLP of an 8B model in each weight format: microseconds for its three products, and the weights' bandwidth.

python benchmarks/products.py --rows 1 16
"""

import argparse
import functools
import statistics

import jax
from jax import lax

import combs_jax as cj
from combs_jax.cli.workloads import seconds
from combs_jax.model.linear import Projections
from combs_jax.quant import FORMATS
from combs_jax.quantization import random_quantized
from combs_jax.weights import nbytes

SPEC = cj.ArchSpec(256, 4096, 14336, 1, 1, 256, (cj.LayerSpec(None),) * 2, "tied")  # two layers overflow the L2 cache


@functools.partial(jax.jit, static_argnums=2)
def mlps(params, x, turns):
    def turn(_, x):
        for weights in params.layers:
            project = Projections(params.spec, weights, params.dtype)
            x = project.one(project.gated(x, "gate", "up", "mlp_norm"), "down", onto=x)
        return x

    return lax.fori_loop(0, turns, turn, x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=["bfloat16", *FORMATS])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--plain", action="store_true", help="use the plain-JAX twins")
    parser.add_argument("--turns", type=int, default=200)
    args, key, runs = parser.parse_args(), jax.random.key(0), []
    with cj.plain_jax(args.plain):
        for kind in args.kinds:
            params = cj.init_params(SPEC, key) if kind == "bfloat16" else random_quantized(SPEC, key, kind)
            size = nbytes([params.layers[0][name] for name in ("gate", "up", "down")])
            for rows in args.rows:
                run = functools.partial(mlps, params, jax.random.normal(key, (rows, SPEC.hidden_size)), args.turns)
                assert jax.numpy.isfinite(run()).all()
                runs.append((kind, rows, size, run))
        for kind, rows, size, run in runs:
            time = statistics.median(seconds(run) for _ in range(3)) / (2 * args.turns)
            print(f"{kind}, {rows} rows: {time * 1e6:.1f} us, {size / time / 1e12:.2f} TB/s", flush=True)


if __name__ == "__main__":
    main()
