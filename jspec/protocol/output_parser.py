"""Splits a model's text into reasoning, content and tool calls, however the text is cut up.

Whatever may yet turn out to be a tag, or the white space before one, is held back. So is everything
from the first tool call on, which is read when the text ends.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jspec.protocol.tools import Format, Schemas, ToolCall
from jspec.text.reasoning import THINK, Marks, Thinking

_IN_MESSAGES = "openai_gptoss", "muse_glimmer"  # These are split whichever parser is named.
REASONING_PARSERS = {
    **dict.fromkeys(["deepseek_r1", "deepseek_v3", "qwen3", "glm45", *_IN_MESSAGES], THINK),
    **dict.fromkeys(["glm47", "granite_thinking_parser"], THINK),
    **dict.fromkeys(["deepseek_v4", "kimi_k2", "minimax_m2", "olmo3", "qwen4"], THINK),
    "nemotron_v3": THINK,
    "gemma4": Marks(("<|channel>",), ("<channel|>",), "thought"),
    "mistral": Marks(("[THINK]",), ("[/THINK]",)),
    "granite": Marks(  # 3.3 has the tags, and 3.2 the phrases.
        ("<think>", "Here is my thought process:", "Here's my thought process:"),
        ("</think>", "Here is my response:", "Here's my response:"),
        wrapper=("<response>", "</response>"),
    ),
}
_HEAD_LENGTH = 160  # Enough to tell a call from a mention of its tag.
# A skipped special token is held between two surrogates, which no decoded text has.
_HIDE, _SHOW = "\udbfe", "\udbff"
_HIDDEN = re.compile(f"{_HIDE}[^{_SHOW}]*{_SHOW}")


def thinking_after(prompt: str, parser: str | None, *, continued: bool = False) -> Thinking:
    """The prompt's end says it, whichever options of the template put it there."""
    openers, closers, label, _ = REASONING_PARSERS.get(parser or "", THINK)
    ending = prompt.rstrip()
    if parser in (None, *_IN_MESSAGES) or ending.endswith(closers):
        return None
    if continued:
        return "open" if max(map(ending.rfind, openers)) > max(map(ending.rfind, closers)) else None
    is_open = any(ending.endswith(opener + label) for opener in openers)
    return "open" if is_open or parser == "deepseek_r1" else "may"


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class OutputParser:
    """Each state takes what it can of the held text, and gives the next state if it is done."""

    def __init__(
        self, thinking: Thinking, format: Format | None, schemas: Schemas, marks: Marks = THINK
    ) -> None:
        self._marks = marks
        self._endings: tuple[str, ...] = ()  # The closing tag of a wrapper that has been opened.
        self._call = format.openers[0] if format and format.interrupts else ""
        self._thinking, self._format, self._schemas = thinking, format, schemas
        self._state: State = self._opening if thinking else self._answering
        self._held, self._parts, self._final = "", Parts(), False

    def feed(self, text: str, *, final: bool = False) -> Parts:
        """What is new, and certain."""
        self._held, self._parts, self._final = self._held + text, Parts(), final
        while state := self._state():
            self._state = state
        self._parts.reasoning = _HIDDEN.sub("", self._parts.reasoning)
        self._parts.content = _HIDDEN.sub("", self._parts.content)
        return self._parts

    def restored(self, special: str) -> str:
        """What to feed next for a special token that the text has skipped.

        It counts as markup, and within a call's arguments. It is never reasoning or content.
        """
        markup = [*self._marks.openers, *self._marks.closers] * bool(self._thinking)
        if special in markup + (
            [*self._format.openers, *self._format.tags] if self._format else []
        ):
            return special
        return f"{_HIDE}{special}{_SHOW}" if self._state in (self._calls, self._doubting) else ""

    def _opening(self) -> "State | None":
        if (tag := self._leading(*self._marks.openers)) is None:
            return None
        if not tag and self._thinking == "may":
            return self._answering
        self._held = self._held.lstrip().removeprefix(tag)
        return self._labelled if tag and self._marks.label else self._trimming(self._reasoning)

    def _labelled(self) -> "State | None":
        if (label := self._leading(self._marks.label)) is None:
            return None
        self._held = self._held.lstrip().removeprefix(label)
        return self._trimming(self._reasoning)

    def _reasoning(self) -> "State | None":
        text, tag = self._until(*filter(None, [*self._marks.closers, self._call]))
        self._parts.reasoning += text.rstrip() if self._final else text
        if not tag:
            return None
        if tag == self._call:
            return self._doubting
        self._held = self._held.lstrip().removeprefix(tag)
        return self._trimming(self._unwrapping)

    def _unwrapping(self) -> "State | None":
        if self._marks.wrapper is None:
            return self._answering
        opener, closer = self._marks.wrapper
        if (tag := self._leading(opener)) is None:
            return None
        self._held, self._endings = self._held.removeprefix(tag), (closer,) * bool(tag)
        return self._trimming(self._answering)

    def _doubting(self) -> "State | None":
        """A call's tag has come in reasoning. It begins the calls only if no `</think>` follows."""
        assert self._format is not None
        text, start = self._held, self._held.index(self._call)
        if len(text) < start + _HEAD_LENGTH and not self._final:
            return None
        end = start + len(self._call)
        if self._format.head.match(text, start, start + _HEAD_LENGTH):
            if not self._final:
                return None
            if not any(map(_any_of(self._marks.closers).search, self._split(text)[1])):
                self._held = text[start:]
                return self._calls
        self._parts.reasoning, self._held = self._parts.reasoning + text[:end], text[end:]
        return self._reasoning

    def _answering(self) -> "State | None":
        if self._format is None or not self._format.leading:
            return self._content
        if (tag := self._leading(*self._format.openers)) is None:
            return None
        return self._calls if tag else self._content

    def _content(self) -> "State | None":
        openers = () if self._format is None or self._format.leading else self._format.openers
        if tags := (*openers, *self._endings):
            text, tag = self._until(*tags)
        else:
            text, tag, self._held = self._held, "", ""
        self._parts.content += text
        if tag in self._endings:
            self._held, self._endings = self._held.lstrip().removeprefix(tag), ()
            return self._content
        return self._calls if tag else None

    def _calls(self) -> None:
        """Text around the calls is content, and so is all from one that cannot be read."""
        if not self._final:
            return
        calls, around = self._split(self._held)
        self._parts.calls += [ToolCall(call.name, _shown(call.arguments)) for call in calls]
        for ending in self._endings:
            around[-1] = around[-1].replace(ending, "", 1)
        parts = (_HIDDEN.sub("", part).rstrip() for part in around)
        self._parts.content += "".join(parts if calls else around)

    def _split(self, text: str) -> tuple[list[ToolCall], list[str]]:
        assert self._format is not None
        calls, around, at = list[ToolCall](), [], 0
        for opener in _any_of(self._format.openers).finditer(text):
            if opener.start() >= at and self._format.head.match(text, opener.start()):
                try:
                    read, end = self._format.read(text, opener.start(), self._schemas)
                except (ValueError, RecursionError):
                    break
                calls += read
                around.append(text[at : opener.start()])
                at = end
        return calls, [*around, text[at:]]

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


def _shown(value: Any) -> Any:
    """With the special tokens in its strings as text."""
    text = json.dumps(value, ensure_ascii=False)
    return json.loads(text.replace(_HIDE, "").replace(_SHOW, "")) if _HIDE in text else value


def _any_of(tags: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tags)))
