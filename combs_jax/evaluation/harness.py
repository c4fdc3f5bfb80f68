"""The lm-eval backend. Importing this module registers it as "combs_jax"."""

import collections
import json
import logging
import zlib
from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401  it fills the registry only while that is empty, so it must come first
import numpy as np
from jax.typing import DTypeLike
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import warning_once

from combs_jax.convert import load, load_tokenizer
from combs_jax.errors import CombsError, whole_number
from combs_jax.evaluation.documents import perplexity
from combs_jax.evaluation.inputs import encode_pairs, encode_texts, start_id, starting_with, with_bos
from combs_jax.evaluation.targets import Passage, passage_logprobs
from combs_jax.params import Params
from combs_jax.text import Tokenizer

logger = logging.getLogger(__name__)

MAX_GENERATED = 256  # tokens, where a task sets no limit
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
SWITCHED_OFF = (("num_beams", 1), ("top_k", 0), ("top_k", -1))  # as tasks written for other backends say it


@register_model("combs_jax")
class CombsLM(LM):
    """A model for lm-eval, from params and a tokenizer or from anything that `load` takes.

    Contexts longer than `max_length`, by default the model's, lose their start; `truncated` counts those requests.
    `batch_size` and `max_batch_size` bound generation alone. `device` is lm-eval's and has no effect: JAX chooses.
    """

    def __init__(
        self,
        pretrained: Params | str,
        tokenizer: Tokenizer | str | None = None,
        *,
        dtype: DTypeLike | None = None,
        revision: str | None = None,
        max_length: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, Params):
            if tokenizer is None or dtype is not None:
                raise CombsError("with loaded params, pass their tokenizer and no dtype: CombsLM(params, tokenizer)")
        elif tokenizer is None:
            tokenizer = load_tokenizer(pretrained, revision=revision)
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(str(tokenizer))
        self.params = pretrained if isinstance(pretrained, Params) else load(pretrained, dtype=dtype, revision=revision)
        longest = self.params.info.context_length
        self.max_length = whole_number("max_length", longest if max_length is None else max_length, 1, longest)
        self.batch_size = int(batch_size) if batch_size and str(batch_size).isdecimal() else max_batch_size
        self.seed, self.progress, self.truncated = seed, progress, 0

    def _keep_ends(self, rows: Sequence[np.ndarray], most: int) -> list[np.ndarray]:
        if count := sum(len(ids) > most for ids in rows):
            logger.warning(
                f"{count:,} of {len(rows):,} requests exceed max_length={self.max_length:,} and lose their start"
            )
            self.truncated += count
        return [ids[-most:] for ids in rows]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        passages = encode_pairs(self.params, [r.args for r in requests], self.tokenizer, "request {}".format)
        for index, passage in enumerate(passages):
            if passage.scored > self.max_length:
                raise CombsError(
                    f"the continuation of request {index} has {passage.scored:,} tokens, and max_length is "
                    f"{self.max_length:,}; only contexts can be truncated"
                )
        rows = self._keep_ends([passage.ids for passage in passages], self.max_length + 1)  # the last is no input
        passages = [Passage(ids, passage.scored) for ids, passage in zip(rows, passages, strict=True)]
        results = passage_logprobs(self.params, passages, self.progress)
        return [(float(logprobs.sum(dtype=np.float64)), greedy) for logprobs, greedy in results]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        texts = [request.args[0] for request in requests]
        if not any(texts):
            return [0.0] * len(texts)
        result = perplexity(
            self.params, texts, tokenizer=self.tokenizer, window=self.max_length, progress=self.progress
        )
        return result.document_logprobs

    def _generate(self, contexts: list[str], settings: dict[str, Any]) -> list[str]:
        from combs_jax.generation import generate

        options = dict(normalize_gen_kwargs(settings, MAX_GENERATED))
        until = handle_stop_sequences(options.pop("until"), self.tokenizer.special_tokens.get("eos_token"))
        stops = [stop for stop in until if stop]
        count = whole_number(
            "max_gen_toks, which max_length bounds,", options.pop("max_gen_toks"), 1, self.max_length - 1
        )
        if options.pop("do_sample"):
            options.setdefault("temperature", 1.0)
        options = {name: value for name, value in options.items() if (name, value) not in SWITCHED_OFF}
        if unknown := sorted(set(options) - set(SAMPLING)):
            raise CombsError(f"the generation settings {unknown} are not implemented; there are {', '.join(SAMPLING)}")
        start = start_id(self.params, self.tokenizer)
        rows = encode_texts(self.params, contexts, self.tokenizer, "requests", False)
        rows = [with_bos(self.tokenizer, ids) if len(ids) else starting_with(start, ids) for ids in rows]
        results = generate(
            self.params,
            [ids.tolist() for ids in self._keep_ends(rows, self.max_length - count)],
            tokenizer=self.tokenizer,
            max_new_tokens=count,
            stop=stops,
            stop_ids=[] if self.tokenizer.eos_id is None else [self.tokenizer.eos_id],
            seed=self.seed,
            batch_size=self.batch_size,
            progress=self.progress,
            **options,
        )
        texts = (self.tokenizer.decode(result.tokens, skip_special_tokens=True) for result in results)
        return [postprocess_generated_text(text, stops, None) for text in texts]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        groups, texts = collections.defaultdict(list), {}
        for index, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True, default=repr)].append(index)
        for indices in groups.values():
            batch = [requests[index] for index in indices]
            results = self._generate([request.args[0] for request in batch], batch[0].args[1])
            for index, request, text in zip(indices, batch, results, strict=True):
                texts[index] = text
                self.cache_hook.add_partial("generate_until", request.args, text)
        return [texts[index] for index in range(len(requests))]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """The conversation as text. Without a generation prompt it ends inside its last message, to be continued."""
        try:
            text = self.tokenizer.render_chat(chat_history, add_generation_prompt=add_generation_prompt)
        except CombsError:
            others = [message for message in chat_history if message["role"] != "system"]
            if len(others) == len(chat_history):
                raise
            text = self.apply_chat_template(others, add_generation_prompt)
            warning_once(logger, "the chat template takes no system message; it is left out, as in lm-eval's backends")
            return text
        if add_generation_prompt:
            return text
        content = chat_history[-1]["content"]
        for ending in (content.lstrip(), content.strip()):  # many templates trim a message
            if (place := text.rfind(ending)) >= 0:
                return text[: place + len(ending)]
        raise CombsError("the chat template rewrites the last message, so that it cannot be continued")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """lm-eval keys its cache of rendered prompts by this."""
        described = json.dumps([self.tokenizer.chat_templates, self.tokenizer.special_tokens], sort_keys=True)
        return f"combs_jax-{zlib.crc32(described.encode()):08x}"

    def get_model_info(self) -> dict[str, Any]:
        """Joins the "config" of lm-eval's results."""
        return {
            "model_dtype": str(self.params.dtype),
            "max_length": self.max_length,
            "truncated_requests": self.truncated,
        }
