"""Times loading a bfloat16 checkpoint from the page cache to the device, beside transformers.

python benchmarks/load.py 8B

Each load runs in a process of its own, after its imports and the device's start. Host memory is the peak growth of the
resident set (Linux), so it counts the pages of mapped files. Each load's weights are checked against those written.
"""

import argparse
import importlib.util
import json
import math
import mmap
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np


def checksum(matrices: list[np.ndarray]) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(matrix).view(np.uint8)) for matrix in matrices]


def write_checkpoint(config: Path, folder: Path) -> tuple[int, list[int]]:
    """Its bytes, and the checksum of each layer's last rows. Each tensor is a window on one run of random numbers."""
    import ml_dtypes
    from safetensors.numpy import save_file

    from combs_jax.convert import names
    from combs_jax.convert.config_export import export_config
    from combs_jax.convert.hf_export import plan_shards, write_index
    from combs_jax.convert.loading import describe
    from combs_jax.params import weight_table

    spec, info = describe(config)
    (family, exported), table = export_config(spec, info), weight_table(spec)
    (folder / "config.json").write_text(json.dumps(exported))
    shapes = {
        name: (sum(table[path].shape[0] for path in paths), *table[paths[0]].shape[1:])
        for name, paths in names.layout(spec, family).items()
    }
    noise = (0.02 * np.random.default_rng(0).standard_normal(1_000_003)).astype(ml_dtypes.bfloat16)
    run = np.resize(noise.view(np.uint16), max(map(math.prod, shapes.values())) + len(shapes)).view(noise.dtype)
    tensors = {name: run[i : i + math.prod(shape)].reshape(shape) for i, (name, shape) in enumerate(shapes.items())}
    sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
    if shutil.disk_usage(folder).free < sum(sizes.values()):
        sys.exit(f"{folder} has no room for {sum(sizes.values()) / 1e9:.1f} GB; choose another with --dir")
    shards = plan_shards(sizes)

    def write(file: str) -> None:
        save_file({name: tensors[name] for name in shards[file]}, folder / file, {"format": "pt"})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, shards))
    write_index(folder, shards, sum(sizes.values()))
    return sum(sizes.values()), checksum([tensor[-4:] for name, tensor in tensors.items() if "down_proj.w" in name])


def measure(load: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def watch() -> None:
        while not done.wait(0.02):
            seen.append(resident())

    seen, done, start = [resident()], threading.Event(), time.perf_counter()
    threading.Thread(target=watch, daemon=True).start()
    model = load()
    seconds = time.perf_counter() - start
    done.set()
    return model, {"seconds": seconds, "host": max(*seen, resident()) - seen[0]}


def load_ours(folder: Path) -> dict[str, Any]:
    import jax

    from combs_jax import load

    device = jax.device_put(np.ones(1)).block_until_ready().device
    params, result = measure(lambda: jax.block_until_ready(load(folder)))
    result |= {"device": (device.memory_stats() or {}).get("peak_bytes_in_use"), "where": device.device_kind}
    return result | {"checksum": checksum([np.asarray(layer["down"][-4:]) for layer in params.layers])}


def load_transformers(folder: Path) -> dict[str, Any]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    gpu = torch.cuda.is_available()
    device = torch.ones(1, device="cuda" if gpu else "cpu").device
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    direct = {"device_map": device} if gpu and importlib.util.find_spec("accelerate") else {}

    def load() -> Any:
        model = kind.from_pretrained(folder, dtype=torch.bfloat16, **direct).to(device)
        if gpu:
            torch.cuda.synchronize()
        return model

    model, result = measure(load)
    where = f"cuda, by {'device_map' if direct else '.to()'}" if gpu else "cpu, mapped but not yet read"
    result |= {"device": torch.cuda.max_memory_allocated() if gpu else None, "where": where}
    rows = [layer.mlp.down_proj.weight[-4:].detach().view(torch.int16).cpu().numpy() for layer in model.model.layers]
    return result | {"checksum": checksum(rows)}


LOADERS = {"combs_jax": load_ours, "transformers": load_transformers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="a config.json, 8B or 1B")
    parser.add_argument("--parts", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--dir", help="where to put the temporary checkpoint")
    parser.add_argument("--child", choices=LOADERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(LOADERS[args.child](args.config)))
        return
    from common import source  # here, so that the children import nothing else

    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        start = time.perf_counter()
        size, written = write_checkpoint(Path(source(str(args.config))), Path(folder))
        print(f"wrote {size / 1e9:.2f} GB in {time.perf_counter() - start:.1f} s", flush=True)
        for part in args.parts * args.repeats:
            command = [sys.executable, __file__, folder, "--child", part]
            result = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
            if result["checksum"] != written:
                sys.exit(f"{part} loaded other weights than were written")
            device = f", device peak {result['device'] / 1e9:.2f} GB" if result["device"] else ""
            print(
                f"{part:<12} {result['seconds']:6.2f} s, {size / 1e9 / result['seconds']:5.1f} GB/s, "
                f"host peak +{result['host'] / 1e9:.2f} GB{device} ({result['where']})",
                flush=True,
            )


if __name__ == "__main__":
    main()
