"""<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"n": 3}<|tool_call_end|>"""

import re

from jspec.protocol.tools.base import Format, Schemas, ToolCall, as_call, read_json, skip

_ALL, _ONE = "<|tool_calls_section_begin|>", "<|tool_call_begin|>"
_ARGUMENTS, _ENDS = (
    "<|tool_call_argument_begin|>",
    ("<|tool_call_end|>", "<|tool_calls_section_end|>"),
)
_HEAD = re.compile(
    rf"(?:{re.escape(_ALL)}\s*)?{re.escape(_ONE)}\s*"
    rf"(?:functions\.)?([^\s<]+):\d+\s*{re.escape(_ARGUMENTS)}"
)


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    if not (head := _HEAD.match(text, at)):
        raise ValueError
    arguments, at = read_json(text, head.end())
    return [as_call({"name": head[1], "arguments": arguments})], skip(text, at, *_ENDS)


def identify(name: str, number: int) -> str:
    """Its template shows an earlier call's function only through the id."""
    return f"functions.{name}:{number}"


FORMAT = Format((_ALL, _ONE), read, _HEAD, (_ARGUMENTS, *_ENDS), interrupts=True, identify=identify)
