"""Splits a model's text into reasoning, content and tool calls, however the text is cut up.

Whatever may yet turn out to be a tag, or the white space before one, is held back. So is everything
from the first tool call on, which is read when the text ends.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from jspec.protocol.tools import Format, Schemas, ToolCall
from jspec.text.reasoning import THINK, UNTHINK, Thinking

REASONING_PARSERS = "deepseek_r1", "qwen3", "glm45"
_CALL = "<tool_call>"  # Models that use this tag may go straight from reasoning to it.


def thinking_after(prompt: str, parser: str | None, *, continued: bool = False) -> Thinking:
    """The prompt's end says it, whichever options of the template put it there."""
    ending = prompt.rstrip()
    if parser is None or ending.endswith(UNTHINK):
        return None
    if continued:
        return "open" if ending.rfind(THINK) > ending.rfind(UNTHINK) else None
    return "open" if ending.endswith(THINK) or parser == "deepseek_r1" else "may"


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class OutputParser:
    """Each state takes what it can of the held text, and gives the next state if it is done."""

    def __init__(self, thinking: Thinking, format: Format | None, schemas: Schemas) -> None:
        self._thinking, self._format, self._schemas = thinking, format, schemas
        self._state: State = self._opening if thinking else self._answering
        self._held, self._parts, self._final = "", Parts(), False

    def feed(self, text: str, *, final: bool = False) -> Parts:
        """What is new, and certain."""
        self._held, self._parts, self._final = self._held + text, Parts(), final
        while state := self._state():
            self._state = state
        return self._parts

    def _opening(self) -> "State | None":
        if (tag := self._leading(THINK)) is None:
            return None
        if not tag and self._thinking == "may":
            return self._answering
        self._held = self._held.lstrip().removeprefix(THINK)
        return self._trimming(self._reasoning)

    def _reasoning(self) -> "State | None":
        calls = self._format is not None and _CALL in self._format.openers
        text, tag = self._until(UNTHINK, *[_CALL] * calls)
        self._parts.reasoning += text.rstrip() if self._final else text
        if not tag:
            return None
        self._held = self._held.lstrip().removeprefix(UNTHINK)
        return self._trimming(self._answering)

    def _answering(self) -> "State | None":
        if self._format is None or not self._format.leading:
            return self._content
        if (tag := self._leading(*self._format.openers)) is None:
            return None
        return self._calls if tag else self._content

    def _content(self) -> "State | None":
        if self._format is None or self._format.leading:
            text, tag, self._held = self._held, "", ""
        else:
            text, tag = self._until(*self._format.openers)
        self._parts.content += text
        return self._calls if tag else None

    def _calls(self) -> None:
        """Text around the calls is content, and so is all from one that cannot be read."""
        if not self._final:
            return
        assert self._format is not None
        text, at, around = self._held, 0, ""
        while opener := _any_of(self._format.openers).search(text, at):
            try:
                calls, end = self._format.read(text, opener.start(), self._schemas)
            except (ValueError, RecursionError):
                break
            self._parts.calls += calls
            around, at = around + text[at : opener.start()].rstrip(), end
        self._parts.content += (around + text[at:]).rstrip() if at else text

    def _trimming(self, then: "State") -> "State":
        def trim() -> State | None:
            self._held = self._held.lstrip()
            return then if self._held else None

        return trim

    def _leading(self, *tags: str) -> str | None:
        """The tag that comes first, "" if none does, or None if it is too soon to say."""
        text = self._held.lstrip()
        found = next(filter(text.startswith, tags), "")
        return found if found or self._final or not any(t.startswith(text) for t in tags) else None

    def _until(self, *tags: str) -> tuple[str, str]:
        """Take the text before the first tag, and say which that is if it has come."""
        held, found = self._held, _any_of(tags).search(self._held)
        if found or not self._final:
            starts = range(max(len(held) - max(map(len, tags)), 0), len(held) + 1)
            partial = (at for at in starts if any(tag.startswith(held[at:]) for tag in tags))
            held = held[: found.start() if found else next(partial)].rstrip()
        self._held = self._held[len(held) :]
        return held, found[0] if found else ""


State = Callable[[], "State | None"]


def _any_of(tags: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tags)))
