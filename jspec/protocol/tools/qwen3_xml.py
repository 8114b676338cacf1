"""<tool_call><function=f><parameter=n>3</parameter></function></tool_call>

Qwen3-Next is served with this parser and writes JSON inside the same tags, so that is read too.
"""

import re

from jspec.protocol.tools import hermes
from jspec.protocol.tools.base import Format, Schemas, ToolCall
from jspec.protocol.tools.tagged import Tags

_FUNCTION = re.compile(
    r"(?:<tool_call>\s*)?<function=([^>\n]+)>(?=\s*(?:<parameter=|</function>|</tool_call>))"
)
_TAGS = Tags(
    head=_FUNCTION.pattern,
    opener=r"<parameter=([^>\n]+)>",
    closer="</parameter>",
    end=r"</function>(?:\s*</tool_call>)?|</tool_call>",
    margin="\n",
)
_HEAD = re.compile(f"{_FUNCTION.pattern}|{hermes.FORMAT.head.pattern}")
_MARKUP = "</tool_call>", "</function>", "<parameter=", "</parameter>"


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    if not (function := _FUNCTION.match(text, at)):
        return hermes.read(text, at, schemas)
    name = function[1].strip()
    arguments, end = _TAGS.read(text, function.end(), schemas.get(name))
    return [ToolCall(name, arguments)], end


FORMAT = Format(("<tool_call>", "<function="), read, _HEAD, _MARKUP, interrupts=True)
QWEN4 = FORMAT._replace(openers=("<tool_call>",))
"""A function's tag alone is text."""
