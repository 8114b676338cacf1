"""What a format of tool calls has to say, and how those in JSON are read."""

import json
import math
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]
"""Each tool's parameters, by its name."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


def random_id(name: str, number: int) -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class Format(NamedTuple):
    openers: tuple[str, ...]
    read: Callable[[str, int, Schemas], tuple[list[ToolCall], int]]
    """The calls that begin at an opener, and where they end. Raises `ValueError` if none do."""
    head: re.Pattern[str] = re.compile("")
    """Matches at an opener that begins a call, and not at one that is only mentioned."""
    tags: tuple[str, ...] = ()
    """The rest of its markup, which a tokenizer may have special tokens for."""
    leading: bool = False
    """Its openers count only at the start of an answer."""
    interrupts: bool = False
    """Models may go straight from reasoning to its first opener."""
    identify: Callable[[str, int], str] = random_id
    """A call's id, from its function's name and its number in the conversation."""


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(number)
    return value


DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)


def skip(text: str, at: int, *tags: str) -> int:
    """Past each of `tags` that comes next, in turn, and the white space before it."""
    for tag in tags:
        if text.startswith(tag, start := skip_space(text, at)):
            at = start + len(tag)
    return at


def skip_space(text: str, at: int) -> int:
    while text[at : at + 1].isspace():
        at += 1
    return at


def read_json(text: str, at: int) -> tuple[Any, int]:
    return DECODER.raw_decode(text, skip_space(text, at))


def as_call(value: Any) -> ToolCall:
    match value:
        case {"name": str(name), "arguments": dict(given)}:
            return ToolCall(name, given)
        case {"name": str(name), "arguments": str(text)}:
            return as_call({"name": name, "parameters": DECODER.decode(text)})
        case {"name": str(name), "parameters": dict(given)}:
            return ToolCall(name, given)
    raise ValueError(value)


def read_list(text: str, at: int) -> tuple[list[ToolCall], int]:
    """A JSON list of one call or more."""
    calls, end = read_json(text, at)
    if not (isinstance(calls, list) and calls):
        raise ValueError(calls)
    return list(map(as_call, calls)), end
