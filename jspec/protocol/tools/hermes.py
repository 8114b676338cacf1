"""<tool_call>{"name": "f", "arguments": {"n": 3}}</tool_call>, whose last tag may be missing."""

import re

from jspec.protocol.tools.base import Format, Schemas, ToolCall, as_call, read_json, skip


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    value, at = read_json(text, skip(text, at, "<tool_call>"))
    call = as_call(
        {"arguments": {}} | value if isinstance(value, dict) and len(value) == 1 else value
    )
    return [call], skip(text, at, "</tool_call>")


FORMAT = Format(
    ("<tool_call>",), read, re.compile(r"<tool_call>\s*\{"), ("</tool_call>",), interrupts=True
)
