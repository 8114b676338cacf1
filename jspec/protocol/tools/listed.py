"""A marker and then [{"name": "f", "arguments": {"n": 3}}], as Granite 3 and Phi-4-mini write."""

import re

from jspec.protocol.tools.base import Format, Schemas, ToolCall, read_list, skip


def _format(*markers: str) -> Format:
    def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        return read_list(text, skip(text, at, *markers))

    return Format(markers, read, re.compile(rf"(?:{'|'.join(map(re.escape, markers))})\s*\["))


GRANITE = _format("<|tool_call|>", "<tool_call>")
PHI4_MINI = _format("functools")
