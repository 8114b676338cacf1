"""What a format of tool calls has to say, and what the formats share."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]
"""Each tool's parameters, by its name."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Format(NamedTuple):
    openers: tuple[str, ...]
    read: Callable[[str, int, Schemas], tuple[list[ToolCall], int]]
    """The calls that begin at an opener, and where they end. Raises `ValueError` if none do."""
    leading: bool = False
    """Its openers count only at the start of an answer."""


def _refuse(constant: str) -> None:
    raise ValueError(constant)


DECODER = json.JSONDecoder(parse_constant=_refuse, strict=False)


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
        case {"name": str(name), "parameters": dict(given)}:
            return ToolCall(name, given)
    raise ValueError(value)


def typed(text: str, schemas: Schemas, tool: str, parameter: str) -> Any:
    """A value that was written as bare text, as what its schema says it is."""
    kinds = _kinds(_part(_part(schemas.get(tool), "properties"), parameter))
    word = text.strip().lower()
    if "null" in kinds and word in ("null", "none"):
        return None
    if "string" in kinds:
        return text
    try:
        return DECODER.decode(word if word in ("true", "false") else text)
    except ValueError:
        return text


def _part(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def _kinds(schema: Any) -> list[Any]:
    def listed(key: str) -> list[Any]:
        return value if isinstance(value := _part(schema, key), list) else [value] * bool(value)

    named = ["string" for option in listed("enum") if isinstance(option, str)] + listed("type")
    return named + [kind for option in listed("anyOf") + listed("oneOf") for kind in _kinds(option)]
