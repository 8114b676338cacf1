"""[TOOL_CALLS]f[ARGS]{"n": 3}. Models before mid-2025 write a JSON list after the marker."""

import re
import uuid

from jspec.protocol.tools.base import Format, Schemas, ToolCall, as_call, read_json, read_list

_HEAD = re.compile(
    r"\[TOOL_CALLS\]\s*(?:(?=\[\s*\{)|([^\s\[{]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{)))"
)


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    if not (head := _HEAD.match(text, at)):
        raise ValueError
    if head[1] is None:
        return read_list(text, head.end())
    arguments, end = read_json(text, head.end())
    return [as_call({"name": head[1], "arguments": arguments})], end


def identify(name: str, number: int) -> str:
    """Its templates refuse any id but one of nine letters and digits."""
    return uuid.uuid4().hex[:9]


_MARKUP = "[ARGS]", "[CALL_ID]"
FORMAT = Format(("[TOOL_CALLS]",), read, _HEAD, _MARKUP, interrupts=True, identify=identify)
