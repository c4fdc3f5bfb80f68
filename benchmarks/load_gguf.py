"""Times `load` of a random GGUF file with a config's shapes, in a fresh process with no compile cache.

python benchmarks/load_gguf.py 8B [--mix q4_k_m] [--folder DIR]
"""

import argparse
import itertools
import os
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def made_up_tokenizer(size):
    """Byte-level BPE over short words, with about as many merges as a real vocabulary of this size."""
    import tokenizers

    import combs_jax as cj

    words = ("".join(w) for length in range(2, 6) for w in itertools.product(string.ascii_lowercase, repeat=length))
    tokens = list(itertools.islice(itertools.chain(tokenizers.pre_tokenizers.ByteLevel.alphabet(), words), size))
    merges = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, min(len(token), 3))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return cj.Tokenizer(backend)


def timed(what, function):
    start = time.perf_counter()
    result = function()
    print(f"{what}: {time.perf_counter() - start:.2f} s", flush=True)
    return result


def write(args):
    import common
    import jax

    import combs_jax as cj
    from combs_jax.quantization import random_quantized

    spec = cj.load_spec(common.source(args.config))
    params = jax.block_until_ready(random_quantized(spec, jax.random.key(0), args.mix))
    print(params, flush=True)
    tokenizer = made_up_tokenizer(spec.vocab_size)
    timed("save", lambda: cj.save(params, args.file, format="gguf", tokenizer=tokenizer))


def load(args):
    import gguf
    import jax
    import numpy as np

    import combs_jax as cj
    from combs_jax.convert.gguf.architectures import tensor_name
    from combs_jax.convert.gguf.header import read_header
    from combs_jax.weights import nbytes

    device = timed("start the backend", jax.devices)[0]
    params = timed("load, cold", lambda: jax.block_until_ready(cj.load(args.file, packed=True)))
    size, peak = args.file.stat().st_size, (device.memory_stats() or {}).get("peak_bytes_in_use")
    print(f"{device.device_kind}: {nbytes(params) / size:.3f} x the file's {size / 1e9:.2f} GB", flush=True)
    if peak:
        print(f"peak while loading: {peak / size:.3f} x the file", flush=True)

    entries, weights = read_header(args.file)[1], params.named()
    for path in {"embed", "head", "layers.0.v", f"layers.{len(params.layers) - 1}.down"} & weights.keys():
        entry, rows = entries[tensor_name(path)], np.array([0, weights[path].shape[0] // 2, -1])
        unpacked = jax.jit(cj.Packed.unpack)(jax.device_get(weights[path])[rows])
        np.testing.assert_allclose(unpacked, gguf.dequantize(entry.blocks()[rows], entry.type), atol=1e-7)
    print("the weights equal gguf.dequantize's", flush=True)

    del params, weights
    timed("load, compiled", lambda: jax.block_until_ready(cj.load(args.file, packed=True)))
    timed("load_spec", lambda: cj.load_spec(args.file))
    timed("load_tokenizer", lambda: cj.load_tokenizer(args.file))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", help="a config.json, 8B or 1B")
    parser.add_argument("--mix", default="q4_k_m", help="a type, or one of llama.cpp's mixes")
    parser.add_argument("--folder", help="for the temporary file")
    parser.add_argument("--step", choices=["write", "load"], help=argparse.SUPPRESS)
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step:
        {"write": write, "load": load}[args.step](args)
        return
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "TQDM_DISABLE": "1"}
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for step in ("write", "load"):  # the file stays in the page cache between them
            command = [sys.executable, __file__, *sys.argv[1:], "--step", step, "--file", f"{folder}/random.gguf"]
            subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
