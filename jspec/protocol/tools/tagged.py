"""Arguments between tags. Nothing is escaped there, so a value may hold the tags themselves.

A closing tag therefore ends a value only if the call goes on from it as a call must: with another
argument, or with its own end. A whole call that a value quotes is passed over.
"""

import re
from collections.abc import Container
from typing import Any

from jspec.protocol.tools.values import Parameters


class Tags:
    def __init__(self, *, head: str, opener: str, closer: str, end: str, margin: str = "") -> None:
        """Patterns for a call's start and end, and an argument's. `opener` captures the name.

        If it has a group called `text`, and that matches, the value is a string.
        """
        self._opener, self._end = re.compile(rf"\s*{opener}"), re.compile(rf"\s*(?:{end})")
        self._line_opener = re.compile(rf"\n{opener}")
        self._head, self._after_call = re.compile(head), re.compile(rf"\s*(?:\Z|{head})")
        self._marks = re.compile(f"(?P<head>{head})|(?P<closer>{closer})|(?P<end>{end})")
        self._margin = margin  # What is written on each side of a value.

    def read(self, text: str, at: int, schema: Any) -> tuple[dict[str, Any], int]:
        """The arguments from `at` on, and where their call ends. Raises `ValueError`."""
        parameters, arguments = Parameters(schema), dict[str, Any]()
        while not (end := self._end.match(text, at)):
            if not (opener := self._opener.match(text, at)):
                raise ValueError
            name, start = opener[1].strip(), opener.end()
            arguments[name] = None
            span = self._closer(text, start, arguments, nests=True)
            if not (span := span or self._closer(text, start, arguments, nests=False)):
                raise ValueError
            stop, at = self._forgotten(text, start, span[0], arguments, parameters) or span
            value = text[start:stop].removeprefix(self._margin).removesuffix(self._margin)
            is_text = opener.groupdict().get("text")
            arguments[name] = value if is_text else parameters.typed(name, value)
        return arguments, end.end()

    def _closer(
        self, text: str, start: int, taken: Container[str], *, nests: bool
    ) -> tuple[int, int] | None:
        """Where the value stops, and where the call goes on. Unless it `nests`, it is lenient."""
        has_margins = bool(self._margin) and text.startswith(self._margin, start)
        doubtful, depth = None, 0  # An end of the call that other text follows.
        for mark in self._marks.finditer(text, start):
            is_inline = has_margins and "\n" not in text[mark.start() - 1 : mark.end() + 1]
            if mark["head"]:
                if doubtful:
                    break
                depth += nests
            elif depth:
                depth -= bool(mark["end"])
            elif mark["end"]:
                if not nests and text[mark.start() - 1] == "\n":  # A closing tag was left out.
                    doubtful = doubtful or (mark.start(), mark.start())
            elif follower := self._opener.match(text, mark.end()):
                if follower[1].strip() not in taken and not is_inline:
                    return mark.span()
            elif end := self._end.match(text, mark.end()):
                if self._after_call.match(text, end.end()):
                    return mark.span()
                doubtful = mark.span()
        return doubtful

    def _forgotten(
        self, text: str, start: int, stop: int, taken: Container[str], parameters: Parameters
    ) -> tuple[int, int] | None:
        """Where a closing tag was left out: before a line that opens a parameter still to come."""
        if not self._margin or self._head.search(text, start, stop):
            return None
        end = self._end.search(text, stop)
        later = {
            found[1] for found in self._opener.finditer(text, stop, end.end() if end else stop)
        }
        for found in self._line_opener.finditer(text, start, stop):
            if found[1] in parameters and found[1] not in taken and found[1] not in later:
                return found.start() + 1, found.start() + 1
        return None
