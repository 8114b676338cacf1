"""<tool_call><function=f><parameter=n>3</parameter></function></tool_call>

Qwen3-Next is served with this parser and writes JSON inside the same tags, so that is read too.
"""

import re

from jspec.protocol.tools import hermes
from jspec.protocol.tools.base import Format, Schemas, ToolCall, skip, typed

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*?)(?:</function>|(?=</tool_call>))", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>(.*?)(?=</parameter>|<parameter=|\Z)", re.DOTALL)


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    if not (function := _FUNCTION.match(text, skip(text, at, "<tool_call>"))):
        return hermes.read(text, at, schemas)
    name = function[1].strip()
    arguments = {
        key: typed(value.removeprefix("\n").removesuffix("\n"), schemas, name, key)
        for key, value in _PARAMETER.findall(function[2])
    }
    return [ToolCall(name, arguments)], skip(text, function.end(), "</tool_call>")


FORMAT = Format(("<tool_call>", "<function="), read)
