"""What a grammar leaves alone: reasoning before the answer, or tool calls in place of it."""

import copy
from typing import Self

from jspec.loader.tokenizer import Tokenizer
from jspec.text.prompts import Prompt
from jspec.text.reasoning import SORTERS
from jspec.text.spelling import spelling_of
from jspec.utils.errors import RequestError


class Preamble:
    def __init__(self, prompt: Prompt, tokenizer: Tokenizer) -> None:
        self._spelling = spelling_of(tokenizer)
        self.is_open = prompt.thinking in ("open", *SORTERS)
        opener, self._closers = prompt.marks.openers[0], [c.encode() for c in prompt.marks.closers]
        self._think = self._token(opener, tokenizer) if prompt.thinking == "may" else None
        self._channels, self._call, self._is_calling = None, None, False
        self._ending = b""  # Enough to hold a part of the closing tag.
        if sorter := SORTERS.get(prompt.thinking):
            self._channels = sorter(is_shaped=not prompt.call_tag)
        elif prompt.call_tag:
            self._call = self._token(prompt.call_tag, tokenizer)
            if self._call is None:
                raise RequestError(
                    f"This model has no token for {prompt.call_tag}, so it cannot choose between a "
                    'call and a format. Set tool_choice to "none" or "required".'
                )

    @property
    def openers(self) -> list[int]:
        """The tokens that may come next in place of the answer's first."""
        return [token for token in (self._think, self._call) if token is not None]

    def copy(self) -> Self:
        other = copy.copy(self)
        other._channels = copy.copy(self._channels)
        return other

    def takes(self, token: int) -> bool:
        """Whether the token belongs to it, and not to the answer."""
        if self._is_calling:
            return True
        if not self.is_open:
            self.is_open, self._is_calling = token in self.openers, token == self._call
            self._think, self._call = None, self._call if self.is_open else None
            return self.is_open
        if self._channels:
            self._channels.sort(self._spelling.text(token, b""))
            self._is_calling = self._channels.is_calling
            self.is_open = self._is_calling or not self._channels.is_answering
        else:
            self._ending = self._ending[-max(map(len, self._closers)) :] + self._spelling[token]
            self.is_open = not any(closer in self._ending for closer in self._closers)
        return True

    def _token(self, tag: str, tokenizer: Tokenizer) -> int | None:
        tokens = tokenizer.encode(tag, add_special_tokens=False)
        return next((token for token in tokens if self._spelling[token] == tag.encode()), None)
