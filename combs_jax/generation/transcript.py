"""From a sequence's tokens, as they come, to pieces of its result: whole characters, and no part of a stop string."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Literal

from combs_jax.generation.requests import Request
from combs_jax.text import Tokenizer

UNFINISHED = "\ufffd"  # what the bytes of half a character decode to
LEAD = 4  # tokens decoded again before new ones, since a decoder treats the start of a text differently


@dataclasses.dataclass
class Generation:
    """A generated sequence or, from `stream`, the next piece of one."""

    tokens: list[int]  # the new ones, with the stop id or the tokens of the stop string that ended them
    text: str | None  # without that stop; None without a tokenizer
    finish_reason: Literal["stop", "length"] | None  # None in a piece that is not the last
    logprobs: list[float] | None = None  # of each token, by the model's own distribution
    index: int = 0  # of the prompt
    sample: int = 0  # which of the prompt's `n`


@dataclasses.dataclass(frozen=True)
class Reading:
    """How tokens are read, for all sequences of a call."""

    tokenizer: Tokenizer | None
    stop: Sequence[str]
    stop_ids: Collection[int]
    logprobs: bool
    streaming: bool


def _lead(tokens: list[int], tokenizer: Tokenizer | None) -> list[int]:
    """The last of `tokens`, from the start of a character."""
    for first in range(len(tokens)):
        if tokenizer and UNFINISHED not in tokenizer.backend.decode(tokens[first:], False):
            return tokens[first:]
    return tokens


class Transcript:
    """One sequence's tokens and text. Each token is decoded a bounded number of times."""

    def __init__(self, request: Request, reading: Reading) -> None:
        self.request, self.reading = request, reading
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self._sent = 0  # tokens given out
        self._settled = 0  # tokens whose text is final
        self._lead = _lead(request.ids[-LEAD:].tolist(), reading.tokenizer)
        self._unsent = ""  # their text, as far as it has not been given out
        self._searched = 0  # characters of it in which no stop string starts

    def _decoded(self, end: int) -> str:
        """The text of the unsettled tokens up to `end`."""
        assert self.reading.tokenizer is not None
        decode, new = self.reading.tokenizer.backend.decode, self.tokens[self._settled : end]
        before, text = decode(self._lead, False).rstrip(UNFINISHED), decode(self._lead + new, False)
        return text[len(before) :] if text.startswith(before) else decode(new, False)

    def _whole(self, end: int) -> str:
        """As `_decoded`, up to the last whole character."""
        text = self._decoded(end)
        if not text.endswith(UNFINISHED):
            return text
        # With byte fallback, half a character spoils the whole ones in the bytes before it.
        shorter = (self._decoded(cut) for cut in range(max(end - 3, self._settled), end))
        return max((one.rstrip(UNFINISHED) for one in (text, *shorter)), key=len)

    def _find_stop(self, text: str) -> int | None:
        found = (text.find(stop, self._searched) for stop in self.reading.stop)
        return min((place for place in found if place >= 0), default=None)

    def _read(self, first: int, end: int, last: bool) -> bool:
        """Takes in the text of the tokens up to `end`. At a stop string, drops what follows and returns True."""
        text = self._unsent + self._whole(end)
        if self._find_stop(text) is not None:
            for cut in range(first + 1, end + 1):
                if (place := self._find_stop(text := self._unsent + self._whole(cut))) is not None:
                    del self.tokens[cut:], self.logprobs[cut:]
                    self._unsent = text[:place]
                    return True
        if last:
            self._unsent = text
            return False
        for cut in range(end, max(end - LEAD, self._settled), -1):
            if not (text := self._decoded(cut)).endswith(UNFINISHED):
                new = self.tokens[self._settled : cut]
                self._lead = new if text else self._lead
                self._unsent, self._settled = self._unsent + text, cut
                break
        self._searched = max(self._searched, len(self._unsent) - max(map(len, self.reading.stop), default=0))
        return False

    def _release(self, last: bool) -> str:
        """Gives out the text that cannot be the start of a stop string."""
        text, stops = self._unsent, () if last else self.reading.stop
        starts = range(self._searched, len(text))
        cut = next((at for at in starts if any(stop.startswith(text[at:]) for stop in stops)), len(text))
        self._unsent, self._searched = text[cut:], 0
        return text[:cut]

    def extend(self, tokens: list[int], logprobs: list[float]) -> Generation | None:
        """Adds tokens. Returns the next piece if the sequence is finished or is being streamed."""
        request, reading, first = self.request, self.reading, len(self.tokens)
        self.tokens += tokens
        self.logprobs += logprobs
        stopped = bool(tokens) and tokens[-1] in reading.stop_ids
        last = stopped or request.prompt_length + len(self.tokens) == request.end
        if reading.tokenizer and (last or reading.stop or reading.streaming):
            stopped |= self._read(first, len(self.tokens) - stopped, last)
        if not (last or stopped or reading.streaming):
            return None
        new, self._sent = slice(self._sent, None), len(self.tokens)
        return Generation(
            self.tokens[new],
            self._release(last or stopped) if reading.tokenizer else None,
            "stop" if stopped else "length" if last else None,
            self.logprobs[new] if reading.logprobs else None,
            request.index,
            request.sample,
        )
