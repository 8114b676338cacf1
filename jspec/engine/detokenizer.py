"""Tokens to text, a token at a time, watching for stop strings."""

from collections.abc import Sequence

from jspec.plan.text import Tokenizer
from jspec.sampling_params import SamplingParams

_CONTEXT = 6  # Prompt tokens decoded with the first output token, which may depend on them.
_MAX_WINDOW = 64
_PARTIAL = "\ufffd"  # What an unfinished UTF-8 character decodes to.


class Detokenizer:
    """Decodes a short window, since a token's text can depend on its neighbours."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._stops = params.stop or ()
        self.text = ""
        self._window: list[int] = []
        self._carried = 0  # Tokens at the window's start that are there only as context.
        self._emitted = 0  # Characters of the window's text that are accounted for.
        self._restart(list(prompt[-_CONTEXT:]))

    @property
    def settled(self) -> int:
        """How much of `text` cannot turn out to be the start of a stop string."""
        longest = max(map(len, self._stops), default=0)
        for start in range(max(len(self.text) - longest + 1, 0), len(self.text)):
            if any(stop.startswith(self.text[start:]) for stop in self._stops):
                return start
        return len(self.text)

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Extend `text`. If that completes a stop string, end the text there and return it."""
        before = len(self.text)
        self._window.append(token)
        decoded = self._decode(self._window)
        whole = decoded if len(self._window) > _MAX_WINDOW else decoded.rstrip(_PARTIAL)
        self._emit(whole)
        if whole == decoded and (len(self.text) > before or len(self._window) > _MAX_WINDOW):
            self._restart(self._window[self._carried :][-_CONTEXT:])
        return self._cut_at_stop(before) if may_stop else None

    def finish(self) -> None:
        """Add a last character that was never completed."""
        self._emit(self._decode(self._window))

    def _emit(self, decoded: str) -> None:
        self.text += decoded[self._emitted :]
        self._emitted = max(self._emitted, len(decoded))

    def _restart(self, context: list[int]) -> None:
        self._window, self._carried = context, len(context)
        self._emitted = len(self._decode(context))

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens,
            skip_special_tokens=self._params.skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return text

    def _cut_at_stop(self, searched: int) -> str | None:
        found = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := self.text.find(stop, max(searched - len(stop) + 1, 0))) >= 0
        ]
        if not found:
            return None
        end, start, stop = min(found)
        self.text = self.text[: end if self._params.include_stop_str_in_output else start]
        self._restart([])
        return stop
