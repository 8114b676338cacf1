"""DeepSeek-V3's and R1's calls: a name and a fenced block of JSON, between special tokens."""

import re

from jspec.protocol.tools.base import Format, Schemas, ToolCall, as_call, read_json, skip


def _tag(name: str) -> str:
    return f"<\uff5c{name}\uff5c>".replace(" ", "\u2581")


_ALL, _ONE = _tag("tool calls begin"), _tag("tool call begin")
_HEAD = re.compile(rf"\s*{_ONE}\w*{_tag('tool sep')}([^\s`]+)\s*```json")


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    if not (head := _HEAD.match(text, skip(text, at, _ALL))):
        raise ValueError
    arguments, at = read_json(text, head.end())
    call = as_call({"name": head[1], "arguments": arguments})
    return [call], skip(text, at, "```", _tag("tool call end"), _tag("tool calls end"))


_MARKUP = tuple(map(_tag, ["tool sep", "tool call end", "tool calls end"]))
FORMAT = Format((_ALL, _ONE), read, re.compile(f"(?:{_ALL})?{_HEAD.pattern}"), _MARKUP)
