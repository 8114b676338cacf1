"""Calls that `tool_choice` demands. A grammar makes any model write them as a list, in JSON."""

import json
from collections.abc import Mapping
from typing import Any

from jspec.protocol.tools.base import Format, Schemas, ToolCall, as_call, read_json
from jspec.text.schemas import loosened, violation

_DESCRIPTIVE = "type", "title", "description", "$schema"
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar(schemas: Schemas, *, several: bool) -> str:
    """In Lark, where each tool's schema is its own document, and so keeps its references."""
    lines = ['start: "[" call ' + '(", " call)* ' * several + '"]"']
    lines.append("call: " + " | ".join(f"call{index}" for index in range(len(schemas))))
    for index, (name, schema) in enumerate(schemas.items()):
        head = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        lines.append(f'call{index}: {head} arguments{index} "}}"')
        lines.append(f"arguments{index}: %json {json.dumps(_tightened(schema))}")
    return "\n".join(lines)


def _tightened(schema: Mapping[str, Any]) -> Any:
    """So that a model cannot ramble: in white space, or in arguments to a tool that takes none."""
    whole = {"type": "object", **schema}
    if not any(value for key, value in schema.items() if key not in _DESCRIPTIVE):
        whole = {"additionalProperties": False} | whole
    whole = loosened(whole)
    return whole | {"x-guidance": _SPACING | whole.get("x-guidance", {})}


def check(schemas: Schemas, calls: Any) -> str:
    """For what the grammar could not enforce."""
    return next(filter(None, (violation(schemas[c["name"]], c["arguments"]) for c in calls)), "")


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    calls, end = read_json(text, at)
    return list(map(as_call, calls)), end


FORMAT = Format(("[",), read, leading=True)
