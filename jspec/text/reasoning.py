"""How models mark their reasoning: with tags, or as gpt-oss does, with channels.

gpt-oss answers in messages, each of a header and a body. The prompt has begun the first header.

    <|channel|>analysis<|message|>Reasoning.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>
    <|start|>assistant<|channel|>final<|message|>The answer.<|return|>
"""

import re
from typing import Literal, NamedTuple

Thinking = Literal["open", "may", "channels"] | None
"""Whether an answer begins inside reasoning, may open some, or comes in channels.

None if nothing looks for reasoning.
"""

START, CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
CALL = f"{CHANNEL}commentary to="
_ENDS = START, "<|end|>", "<|call|>", "<|return|>"
MARKERS = frozenset({*_ENDS, CHANNEL, MESSAGE, "<|constrain|>"})
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class Marks(NamedTuple):
    """The tags around reasoning."""

    opener: str = "<think>"
    closer: str = "</think>"
    label: str = ""
    """A word that follows the opener, and is no part of the reasoning."""


THINK = Marks()


def awaits_channel(prompt: str) -> bool:
    return prompt.endswith(f"{START}assistant")


class Channels:
    """Sorts an answer, token by token, into reasoning and text. Calls keep a header in the text."""

    def __init__(self, *, is_shaped: bool) -> None:
        """If a grammar shapes the answer, that follows any header but the reasoning's."""
        self._is_shaped = is_shaped
        self._header: str | None = ""
        self._is_reasoning = self.is_calling = False
        self._has_reasoned = self._has_spoken = False

    @property
    def is_answering(self) -> bool:
        return self._header is None and not self._is_reasoning

    def sort(self, piece: str, *, is_hidden: bool = False) -> tuple[str, str]:
        """What a token adds to the reasoning, and to the text."""
        if piece in _ENDS:
            self._header = ""
        elif piece == CHANNEL:
            self._header = (self._header or "") + piece
        elif self._header is None:
            shown = "" if is_hidden else piece
            return (shown, "") if self._is_reasoning else ("", shown)
        elif piece == MESSAGE:
            header, self._header = self._header, None
            return self._begin(header)
        else:
            self._header += " " if is_hidden else piece
        return "", ""

    def stray(self) -> str:
        """At the end: what was taken for a header, if the model has plainly written none."""
        header = self._header or ""
        is_header = CHANNEL in header or "assistant".startswith(header) or _RECIPIENT.search(header)
        return "" if is_header else header

    def _begin(self, header: str) -> tuple[str, str]:
        recipient = None if self._is_shaped else _RECIPIENT.search(header)
        self._is_reasoning = f"{CHANNEL}analysis" in header and not recipient
        self.is_calling = bool(recipient)
        if recipient:
            return "", f"{CALL}{recipient[1]}{MESSAGE}"
        if self._is_reasoning:
            gap, self._has_reasoned = "\n" * self._has_reasoned, True
            return gap, ""
        gap, self._has_spoken = "\n" * self._has_spoken, True
        return "", gap
