"""From the user's prompts to checked requests, in the order in which they are best run."""

import dataclasses
import hashlib
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from combs_jax.cache.pages import pages_for
from combs_jax.cache.prefixes import common_prefix, frequency_class
from combs_jax.cache.store import PAGE
from combs_jax.errors import CombsError, whole_number
from combs_jax.model.inputs import check_ids, token_array
from combs_jax.params import Params
from combs_jax.sharding.hosts import from_each_process
from combs_jax.sharding.meshes import mesh_of
from combs_jax.spec import Rope
from combs_jax.text import Tokenizer

MAX_SEQUENCES = 2**24


@dataclasses.dataclass(eq=False)
class Request:
    """One sequence to generate."""

    index: int  # of its prompt
    sample: int
    ids: np.ndarray  # to start from: the prompt, and what was generated before a restart
    prompt_length: int
    end: int  # the greatest length, prompt included
    stream: np.ndarray  # of random numbers: two words
    ropes: frozenset[Rope]  # those of the model that follow a row's length

    @property
    def context(self) -> np.ndarray:
        """The tokens to prefill. The last one is left for the first decoding step."""
        return self.ids[:-1]

    @property
    def pages(self) -> int:
        return pages_for(self.end - 1)

    @property
    def frequencies(self) -> int:
        """A number that two requests have in common if their contexts are rotated alike."""
        return frequency_class(self.ropes, len(self.ids))


def reusable(earlier: Request, request: Request) -> int:
    """The tokens of `request` that need no prefill after `earlier`: whole pages, or all of an equal context."""
    common = common_prefix(earlier.context, request.context)
    if common and earlier.frequencies != request.frequencies:
        return 0
    return common if common == len(request.context) == len(earlier.context) else common - common % PAGE


def _listed(prompts: Any) -> list[Any]:
    if not isinstance(prompts, str | bytes | Mapping) and isinstance(prompts, Iterable):
        prompts = list(np.asarray(prompts) if hasattr(prompts, "devices") else prompts)
        if not prompts or not isinstance(prompts[0], int | np.integer | Mapping):
            return prompts
    raise CombsError("prompts must be a list of prompts, each a string, chat messages or ids; for one, pass [prompt]")


def encode_prompts(params: Params, prompts: Any, tokenizer: Tokenizer | None) -> list[np.ndarray]:
    """Each prompt's checked ids. An empty prompt becomes BOS, or else EOS."""
    prompts, info = _listed(prompts), params.info
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    try:
        encoded = iter(tokenizer.encode_batch(texts) if tokenizer and texts else [])
    except CombsError:
        encoded = iter([])  # one by one below, which finds the prompt at fault

    def encode(prompt: Any) -> np.ndarray:
        is_chat = isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
        if is_chat or isinstance(prompt, str):
            if tokenizer is None:
                raise CombsError("text needs tokenizer=load_tokenizer(...)")
            prompt = tokenizer.chat(prompt) if is_chat else next(encoded, None) or tokenizer.encode(prompt)
        ids = np.array(token_array(prompt, ("seq",), "its ids"))
        if not len(ids):
            if info.bos_id is None and not info.eos_ids:
                raise CombsError("it is empty, and this model has no BOS or EOS token to start from")
            ids = np.array([info.eos_ids[0] if info.bos_id is None else info.bos_id], np.int32)
        check_ids(ids, params.spec, "position ")
        return ids

    rows = []
    for index, prompt in enumerate(prompts):
        try:
            rows.append(encode(prompt))
        except CombsError as error:
            raise CombsError(f"prompt {index}: {error}") from error
    return rows


def make_requests(params: Params, rows: list[np.ndarray], max_new_tokens: Any, n: int, seed: Any) -> list[Request]:
    """`n` requests a prompt. A random stream follows from the seed, the prompt, and how often that came before."""
    if isinstance(max_new_tokens, Iterable) and getattr(max_new_tokens, "shape", None) != ():
        budgets = list(max_new_tokens)
    else:
        budgets = [whole_number("max_new_tokens", max_new_tokens, 0)] * len(rows)
    if len(budgets) != len(rows):
        raise CombsError(f"max_new_tokens must be one number, or one for each of the {len(rows)} prompts")
    if len(rows) * (n := whole_number("n", n, 1)) > MAX_SEQUENCES:
        raise CombsError(f"one call generates at most {MAX_SEQUENCES:,} sequences, not {len(rows) * n:,}; split it")
    if seed is None:
        seed = from_each_process(mesh_of(params.final_norm), secrets.randbits(64))[0]
    seed = whole_number("seed", seed, 0, 2**64 - 1)
    requests, context = [], params.info.context_length
    repeats: Counter[bytes] = Counter()
    for index, (ids, budget) in enumerate(zip(rows, budgets, strict=True)):
        end = len(ids) + whole_number("max_new_tokens", budget, 0)
        if end > context:
            way_out = f"lower max_new_tokens to {context - len(ids):,}" if len(ids) < context else "shorten it"
            raise CombsError(
                f"prompt {index} has {len(ids):,} tokens, and with {budget:,} new ones does not fit the model's "
                f"context of {context:,}; {way_out}"
            )
        digest = hashlib.sha256(ids.astype("<i4").tobytes()).digest()
        for sample in range(n):
            words = np.frombuffer(hashlib.sha256(digest + f"{seed} {repeats[digest]}".encode()).digest(), "<u4", 2)
            requests.append(Request(index, sample, ids, len(ids), end, words, params.spec.stretching_ropes))
            repeats[digest] += 1
    return requests


def running_order(requests: list[Request]) -> list[Request]:
    """Prompts that start alike become neighbours. Long answers go first, so that the batch stays full to the end."""
    groups: dict[bytes, list[Request]] = {}
    for request in requests:
        groups.setdefault(request.context[:PAGE].tobytes(), []).append(request)
    ordered = []
    for group in sorted(groups.values(), key=lambda group: min(one.prompt_length - one.end for one in group)):
        ordered += sorted(group, key=lambda one: (one.frequencies, one.context.tobytes())) if group[1:] else group
    return ordered
