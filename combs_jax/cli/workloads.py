"""Timed uses of the public calls, on random tokens."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from combs_jax.cache import init_cache
from combs_jax.generation import generate
from combs_jax.model import prefill
from combs_jax.params import Params
from combs_jax.weights import nbytes

OPENING = 4  # tokens whose time, with the prompt's, is taken off a generation's


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    tokens: int
    run: Callable[[], Any]
    passes: int = 1  # over the weights
    overhead: Callable[[], Any] = lambda: None  # the part of `run` that does not count

    def warm_up(self) -> float:
        """The seconds of the first call, compilation included."""
        first = seconds(self.run)
        seconds(self.overhead)
        return first

    def median_seconds(self, repeats: int) -> float:
        whole, overhead = zip(*((seconds(self.run), seconds(self.overhead)) for _ in range(repeats)), strict=True)
        return max(statistics.median(whole) - statistics.median(overhead), 1e-9)


def streamed_bytes(params: Params) -> int:
    """What one pass reads: every weight but an embedding that is only looked up."""
    return nbytes(params) - (0 if params.spec.head == "tied" else nbytes(params.embed))


def random_prompts(params: Params, batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, params.spec.vocab_size, (batch, length), np.int32)


def decoding(params: Params, batch: int, context: int, steps: int) -> Workload:
    prompts = random_prompts(params, batch, context).tolist()

    def run(count: int) -> Any:
        return generate(params, prompts, max_new_tokens=count, ignore_eos=True, batch_size=batch, progress=False)

    return Workload(f"decode, batch {batch}", batch * steps, lambda: run(OPENING + steps), steps, lambda: run(OPENING))


def prefilling(params: Params, length: int) -> Workload:
    tokens = random_prompts(params, 1, length)
    return Workload(
        f"prefill, {length:,}", length, lambda: prefill(params, tokens, init_cache(params, 1, length), donate=True)[0]
    )
