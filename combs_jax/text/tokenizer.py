"""Text to token ids and back."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tokenizers

from combs_jax.errors import CombsError

Message: TypeAlias = Mapping[str, Any]

_END_MARK = "COMBS_JAX_END_OF_MESSAGE "  # its space shows whether the template trims messages


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, Sequence) and all(isinstance(item, Mapping) for item in value)


def _check_text(text: Any) -> str:
    if not isinstance(text, str):
        raise CombsError(f"text must be a string, not a {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise CombsError(f"the text is not valid Unicode at character {error.start}") from error
    return text


@dataclasses.dataclass(eq=False, repr=False)
class Tokenizer:
    """A `tokenizers` pipeline, with the special tokens and chat templates that go with it."""

    backend: tokenizers.Tokenizer
    special_tokens: dict[str, str] = dataclasses.field(default_factory=dict)  # "bos_token" and the like
    chat_templates: dict[str, str] = dataclasses.field(default_factory=dict)  # "default", and perhaps "tool_use"

    def __post_init__(self) -> None:
        self.backend.no_truncation()  # a saved tokenizer may carry the settings of its last use
        self.backend.no_padding()

    @functools.cached_property
    def vocab_size(self) -> int:
        return self.backend.get_vocab_size()

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    def _special_id(self, role: str) -> int | None:
        return self.backend.token_to_id(self.special_tokens[role]) if role in self.special_tokens else None

    @functools.cached_property
    def _leading_id(self) -> int | None:
        """The token that the pipeline puts before every text."""
        added, plain = self.backend.encode("a").ids, self.backend.encode("a", add_special_tokens=False).ids
        return None if added[:1] == plain[:1] else added[0]

    @functools.cached_property
    def bos_id(self) -> int | None:
        named = self._special_id("bos_token")
        return self._leading_id if named is None else named

    @functools.cached_property
    def eos_id(self) -> int | None:
        return self._special_id("eos_token")

    @functools.cached_property
    def adds_bos(self) -> bool:
        """Whether the model expects its input to start with BOS."""
        return self.bos_id is not None and self._leading_id == self.bos_id

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        """`encode` for many texts, in parallel."""
        if isinstance(texts, str):
            raise CombsError("encode_batch takes a list of texts; use encode for one")
        encodings = self.backend.encode_batch_fast(
            [_check_text(text) for text in texts], add_special_tokens=add_special_tokens
        )
        rows = [encoding.ids for encoding in encodings]
        if add_special_tokens and self.adds_bos:  # a text that spells out its BOS gets no second one
            return [ids[1:] if ids[1:2] == [self.bos_id] else ids for ids in rows]
        return rows

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_batch([text], add_special_tokens)[0]

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> str:
        try:
            array = np.asarray(ids)
        except ValueError:  # ragged rows
            array = None
        if (
            array is None
            or array.ndim > 1
            or (array.size and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**32))
        ):
            raise CombsError("decode takes one flat list of token ids, none of them negative")
        return self.backend.decode(array.ravel().tolist(), skip_special_tokens=skip_special_tokens)

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """The conversation as text. `variables`, such as `tools` or `enable_thinking`, go to the template.

        It ends by opening the assistant's turn, or, with `continue_final_message`, within the last message.
        """
        from combs_jax.text.chat import render

        tools = variables.get("tools")
        template = (tools is not None and self.chat_templates.get("tool_use")) or self.chat_template
        if template is None:
            raise CombsError(
                "this tokenizer has no chat template; pass plain text, or use the model's instruct version"
            )
        if not _is_list_of_dicts(messages) or not messages or not all("role" in message for message in messages):
            raise CombsError("messages must be a list such as [{'role': 'user', 'content': 'Hello'}]")
        if tools is not None and not _is_list_of_dicts(tools):
            raise CombsError("tools must be a list of JSON schemas, each a dict")
        # Templates test whether a key is there, and would print a None.
        turns = [{key: value for key, value in message.items() if value is not None} for message in messages]
        if continue_final_message:
            if add_generation_prompt or not isinstance(turns[-1].get("content"), str):
                raise CombsError("continue_final_message needs text in the last message, and no generation prompt")
            turns[-1]["content"] += _END_MARK
        opens = not continue_final_message if add_generation_prompt is None else add_generation_prompt
        given = {"messages": turns, "add_generation_prompt": opens, "tools": None, "documents": None}
        text = render(template, self.special_tokens | given | variables)
        if not continue_final_message:
            return text
        if _END_MARK.strip() not in text:
            raise CombsError("the chat template leaves out the last message, so it cannot be continued")
        end = text.rindex(_END_MARK.strip())
        return text[:end] if text.startswith(_END_MARK, end) else text[:end].rstrip()

    def chat(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """The ids of `render_chat`'s text. The template alone decides on BOS, so there is never a second one."""
        return self.encode(self.render_chat(messages, **options), add_special_tokens=False)

    def __repr__(self) -> str:
        chat = "with" if self.chat_template else "without"
        return (
            f"Tokenizer({self.vocab_size:,} tokens, bos_id={self.bos_id}, eos_id={self.eos_id}, {chat} a chat template)"
        )


def check_tokenizer(tokenizer: Any, vocab_size: int) -> None:
    """Refuses another model's tokenizer. Sizes may differ a little: models pad theirs, and tokenizers gain tokens."""
    if not isinstance(tokenizer, Tokenizer | None):
        raise CombsError(f"tokenizer must come from combs_jax.load_tokenizer, not be a {type(tokenizer).__name__}")
    if tokenizer and abs(tokenizer.vocab_size - vocab_size) > max(1024, vocab_size // 10):
        raise CombsError(
            f"the tokenizer does not fit the model: it has {tokenizer.vocab_size:,} tokens, and the model "
            f"{vocab_size:,}. Load both from one source, or pass token ids without a tokenizer"
        )
