"""Tokens to text, a token at a time, watching for stop strings."""

from collections.abc import Sequence

from jspec.api.sampling_params import SamplingParams
from jspec.loader.tokenizer import Tokenizer

_CONTEXT = 6  # Earlier tokens decoded with each new one.
_MAX_WINDOW = 64
_PARTIAL = "\ufffd"  # What an unfinished UTF-8 character decodes to.


class Detokenizer:
    """Decodes a short window, since a token's text can depend on its neighbours."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._stops = params.stop or ()
        self.text = ""
        self._window: list[int] = []
        self._known = ""  # The window's text that is accounted for.
        self._restart(prompt)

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
            self._restart(self._window)
        return self._cut_at_stop(before) if may_stop else None

    def finish(self) -> None:
        """Add a last character that was never completed."""
        self._emit(self._decode(self._window))

    def _emit(self, decoded: str) -> None:
        known = self._known
        if not decoded.startswith(known):  # A character that the prompt began has been completed.
            known = known.rstrip(_PARTIAL)
        if len(decoded) > len(known):
            self.text += decoded[len(known) :]
            self._known = decoded

    def _restart(self, tokens: Sequence[int]) -> None:
        """Keep the last few tokens, from the start of a character, which is up to 3 bytes back."""
        for size in range(_CONTEXT, _CONTEXT + 4):
            self._window = list(tokens[-size:])
            self._known = self._decode(self._window)
            if not self._known.startswith(_PARTIAL):
                break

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
