"""Cuts a checkpoint of under 30 MB from SmolLM2's real weights, for testing on a machine without a network.

python benchmarks/make_slice.py slice
COMBS_JAX_TEST_SLICE=slice HF_HUB_OFFLINE=1 pytest -s tests/model/test_real_models.py
"""

import argparse
import dataclasses
import json
from pathlib import Path

import tokenizers

import combs_jax as cj
from combs_jax.convert.hf_export import write_hf
from combs_jax.weights import format_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cut_tokenizer(tokenizer: cj.Tokenizer, vocab_size: int) -> cj.Tokenizer:
    """BPE numbers its tokens in the order of their merges, so the first ones make a whole, smaller tokenizer."""
    pipeline = json.loads(tokenizer.backend.to_str())
    model = pipeline["model"]
    model["vocab"] = {token: index for token, index in model["vocab"].items() if index < vocab_size}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    return dataclasses.replace(tokenizer, backend=tokenizers.Tokenizer.from_str(json.dumps(pipeline)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 1, 29], help="the layers to keep")
    parser.add_argument("--vocab", type=int, default=4096, help="the tokens to keep")
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists already")

    params = cj.load(MODEL)
    kinds, layers = (tuple(whole.layers[index] for index in args.layers) for whole in (params.spec, params))
    spec = dataclasses.replace(params.spec, vocab_size=args.vocab, layers=kinds)
    args.folder.mkdir(parents=True)
    cut = params.replace(spec=spec, layers=layers, embed=params.embed[: args.vocab])
    write_hf(cut, args.folder, cut_tokenizer(cj.load_tokenizer(MODEL), args.vocab))
    print(f"{args.folder}: {format_bytes(sum(file.stat().st_size for file in args.folder.iterdir()))}")


if __name__ == "__main__":
    main()
