"""How models mark their reasoning: with tags, or with a message of its own.

gpt-oss answers in messages, each of a header and a body. The prompt has begun the first header.

    <|channel|>analysis<|message|>Reasoning.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>
    <|start|>assistant<|channel|>final<|message|>The answer.<|return|>

So does Muse Glimmer, whose headers name only a recipient: `self`, a tool or `user`.

     to=self<|message|>Reasoning.<|eom|>
    <|start|>assistant to=user<|message|>The answer.<|eot|>
"""

import re
from typing import Literal, NamedTuple

Thinking = Literal["open", "may", "channels", "recipients"] | None
"""Whether an answer begins inside reasoning, may open some, or comes in messages of either kind.

None if nothing looks for reasoning.
"""

START, CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
CALL, ADDRESS = f"{CHANNEL}commentary to=", f"{START}assistant to="
_MUSE_ENDS = "<|eom|>", "<|eot|>"
_ENDS = START, "<|end|>", "<|call|>", "<|return|>", *_MUSE_ENDS
MARKERS = frozenset({*_ENDS, CHANNEL, MESSAGE, "<|constrain|>"})
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_HEADER_LENGTH = 256


class Marks(NamedTuple):
    """The tags around reasoning, each in all its spellings."""

    openers: tuple[str, ...] = ("<think>",)
    closers: tuple[str, ...] = ("</think>",)
    label: str = ""
    """A word that follows the opener, and is no part of the reasoning."""
    wrapper: tuple[str, str] | None = None
    """Tags that may enclose the answer after it."""


THINK = Marks()


def awaited_messages(prompt: str) -> Thinking:
    """The kind of header that a prompt has begun, if any. Its last message's end tells which."""
    if (earlier := prompt.removesuffix(f"{START}assistant")) == prompt:
        return None
    return "recipients" if earlier.endswith(_MUSE_ENDS) else "channels"


class Channels:
    """Sorts an answer, token by token, into reasoning and text. Calls keep a header in the text."""

    answer_header = f"{CHANNEL}final{MESSAGE}"
    call_header = CALL
    tool_parser = "openai"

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

    def _route(self, header: str, recipient: str | None) -> tuple[bool, str | None]:
        """Whether a message is reasoning, and the tool that it calls."""
        tool = None if self._is_shaped else recipient
        return f"{CHANNEL}analysis" in header and not tool, tool

    def _begin(self, header: str) -> tuple[str, str]:
        named = _RECIPIENT.search(header)
        self._is_reasoning, tool = self._route(header, named[1] if named else None)
        self.is_calling = bool(tool)
        if tool:
            return "", f"{self.call_header}{tool}{MESSAGE}"
        if self._is_reasoning:
            gap, self._has_reasoned = "\n" * self._has_reasoned, True
            return gap, ""
        gap, self._has_spoken = "\n" * self._has_spoken, True
        return "", gap


class Recipients(Channels):
    """Muse Glimmer's messages. It may forget to end one before it addresses the next."""

    answer_header = f" to=user{MESSAGE}"
    call_header = ADDRESS
    tool_parser = "muse_glimmer"
    _recent = ""

    def sort(self, piece: str, *, is_hidden: bool = False) -> tuple[str, str]:
        if piece == MESSAGE and self._header is None:
            word = "".join(self._recent.split()[-1:])
            self._header = word if _RECIPIENT.fullmatch(word) else None
        self._recent = self._recent[-_HEADER_LENGTH:] + piece
        return super().sort(piece, is_hidden=is_hidden)

    def _route(self, header: str, recipient: str | None) -> tuple[bool, str | None]:
        is_call = recipient not in (None, "self", "user") and not self._is_shaped
        return recipient == "self", recipient if is_call else None


SORTERS: dict[Thinking, type[Channels]] = {"channels": Channels, "recipients": Recipients}
