"""`generate` and `stream`: their options, checked before any work starts."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, Literal, TypedDict, Unpack

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from combs_jax.cache.state import RING_SLACK, cache_dtype, check_kind
from combs_jax.errors import CombsError, whole_number
from combs_jax.generation import plan as planning
from combs_jax.generation.requests import Request, encode_prompts, make_requests, running_order
from combs_jax.generation.sampling import History, sampling_rules
from combs_jax.generation.scheduler import Job, PromptCache, Scheduler
from combs_jax.generation.transcript import Generation, Reading, Transcript
from combs_jax.model.inputs import check_ids, token_array
from combs_jax.params import Params, resolve_spec
from combs_jax.progress import progress
from combs_jax.text import Tokenizer
from combs_jax.text.tokenizer import check_tokenizer
from combs_jax.tracing import is_tracing


class Options(TypedDict, total=False):
    """The further keywords of `generate` and `stream`. None means the default."""

    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    logits_fn: Callable[[Float[Array, " vocab"], History], Float[Array, " vocab"]] | None
    seed: int | None
    n: int
    stop: str | Sequence[str] | None
    stop_ids: Sequence[int] | None
    ignore_eos: bool
    logprobs: bool
    draft: Literal["ngram"] | Params | None
    draft_tokens: int | None
    batch_size: int | None
    cache_kind: Literal["contiguous", "paged"] | None
    cache_dtype: DTypeLike | None
    prompt_cache: PromptCache | None
    progress: bool


def _reading(params: Params, tokenizer: Tokenizer | None, options: dict[str, Any], streaming: bool) -> Reading:
    check_tokenizer(tokenizer, params.spec.vocab_size)
    stop = options.get("stop", ())
    stop = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(one, str) and one for one in stop):
        raise CombsError("stop must be a list of strings, none of them empty; token ids go in stop_ids")
    if stop and tokenizer is None:
        raise CombsError("stop strings need tokenizer=load_tokenizer(...)")
    given = options.get("stop_ids", ())
    ids = np.asarray(token_array(list(given) if isinstance(given, Iterable) else [given], ("ids",), "stop_ids"))
    check_ids(ids, params.spec, "stop_ids")
    eos = params.info.eos_ids or ([tokenizer.eos_id] if tokenizer and tokenizer.eos_id is not None else [])
    stop_ids = {*ids.tolist(), *(() if options.get("ignore_eos") else eos)}
    return Reading(tokenizer, stop, stop_ids, bool(options.get("logprobs")), streaming)


def _speculation(params: Params, draft: Any, guesses: int | None) -> tuple[tuple[Params, ...], int]:
    """The models to run, and the guesses a step."""
    if draft is None:
        return (params,), 0
    if not isinstance(draft, Params) and not (isinstance(draft, str) and draft == "ngram"):
        raise CombsError(f"draft must be 'ngram' or a smaller model's params, not {draft!r}")
    models = (params, draft) if isinstance(draft, Params) else (params,)
    ours, theirs = params.spec.vocab_size, models[-1].spec.vocab_size
    if abs(ours - theirs) > ours // 100:  # sizes of one family may pad their vocabulary differently
        raise CombsError(f"the draft model has {theirs:,} tokens and the model {ours:,}; they must share a tokenizer")
    default = 3 if isinstance(draft, Params) else 7
    return models, whole_number("draft_tokens", default if guesses is None else guesses, 1, RING_SLACK - 1)


def _run(job: Job, requests: list[Request], options: dict[str, Any]) -> Iterator[Generation]:
    """Plans at once, which may refuse, and runs as the results are asked for."""
    kind, prompt_cache, batch_size = (options.get(name) for name in ("cache_kind", "prompt_cache", "batch_size"))
    check_kind(kind or "paged")
    batch_size = batch_size if batch_size is None else whole_number("batch_size", batch_size, 1)
    if prompt_cache is not None and (not isinstance(prompt_cache, PromptCache) or requests[1:] or kind == "paged"):
        raise CombsError("prompt_cache takes a PromptCache(), which keeps the contiguous cache of a single sequence")
    work = running_order([one for one in requests if one.end > one.prompt_length])
    settings = job.pace, batch_size, kind, job.dtype, job.guesses, prompt_cache is not None
    plan = planning.make_plan(job.models, work, *settings) if work else None

    def pieces() -> Iterator[Generation]:
        empty = (Transcript(one, job.reading).extend([], []) for one in requests if one.end == one.prompt_length)
        yield from filter(None, empty)
        if plan is None:
            return
        shown, tokens = options.get("progress", not job.reading.streaming), 0
        with progress("generating", len(work), "seq", shown) as bar:
            for event in Scheduler(job, plan, work, prompt_cache).run():
                if isinstance(event, int):
                    bar.set_postfix_str(f"{(tokens := tokens + event):,} tokens", refresh=False)
                else:
                    yield event
                bar.miniters = 0  # so that the count of tokens moves while no sequence finishes
                bar.update(not isinstance(event, int) and event.finish_reason is not None)

    return pieces()


def start(
    params: Params,
    prompts: Any,
    tokenizer: Tokenizer | None,
    max_new_tokens: Any,
    temperature: float,
    given: Options,
    streaming: bool = False,
    skip: Container[tuple[int, int]] = (),
    only_call: bool = False,
) -> Iterator[Generation]:
    """Results as they finish, or their pieces when `streaming`. Leaves out each `(index, sample)` in `skip`.

    The `only_call` of a process compiles no sampler if it is greedy, since no later call could use it.
    """
    if unknown := given.keys() - Options.__annotations__.keys():
        raise CombsError(f"there is no option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
    if is_tracing():
        raise CombsError("generate runs a loop on the host, so it cannot be traced; under jit, use prefill and decode")
    resolve_spec(params)
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    rules = sampling_rules(
        temperature, *map(options.get, ("top_k", "top_p", "min_p", "repetition_penalty", "logits_fn"))
    )
    reading = _reading(params, tokenizer, options, streaming)
    models, guesses = _speculation(params, options.get("draft"), options.get("draft_tokens"))
    if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(models)):  # or each program would send them again
        models = jax.device_put(models)
    pace = planning.current_pace()
    pace = pace._replace(branches=False) if only_call and rules.is_argmax else pace
    job = Job(models, rules, reading, guesses, cache_dtype(params, options.get("cache_dtype")), pace)
    rows = encode_prompts(params, prompts, tokenizer)
    requests = make_requests(params, rows, max_new_tokens, options.get("n", 1), options.get("seed"))
    return _run(job, [one for one in requests if (one.index, one.sample) not in skip], options)


def generate(
    params: Params,
    prompts: Iterable[Any],
    *,
    tokenizer: Tokenizer | None = None,
    max_new_tokens: int | Sequence[int],
    temperature: float = 0,
    **options: Unpack[Options],
) -> list[Generation]:
    """One result a prompt, in order; with `n`, that many in a row. A prompt is a string, chat messages or token ids.

    Greedy by default, up to one of the checkpoint's EOS ids or `max_new_tokens`: a number, or one a prompt.

    Sampling: `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`, `logits_fn`, `seed`, `n`.
    Stopping: `stop` (strings), `stop_ids` (beside EOS), `ignore_eos`. `logprobs=True` adds each token's.
    Speculation: `draft` ("ngram" or a smaller model's params), `draft_tokens`.
    Resources: `batch_size`, `cache_kind`, `cache_dtype`, `prompt_cache`, `progress`.
    """
    results = start(params, prompts, tokenizer, max_new_tokens, temperature, options)
    return sorted(results, key=lambda result: (result.index, result.sample))


def stream(
    params: Params,
    prompts: Iterable[Any],
    *,
    tokenizer: Tokenizer | None = None,
    max_new_tokens: int | Sequence[int],
    temperature: float = 0,
    **options: Unpack[Options],
) -> Iterator[Generation]:
    """As `generate`, but yields pieces as they come. Those with one `index` and `sample` add up to its result.

    A piece's text holds whole characters and no part of a stop string. The last piece has the `finish_reason`.
    """
    return start(params, prompts, tokenizer, max_new_tokens, temperature, options, streaming=True)
