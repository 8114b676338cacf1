"""<tool_call>f<arg_key>n</arg_key><arg_value>3</arg_value></tool_call>"""

import re

from jspec.protocol.tools.base import Format, Schemas, ToolCall, skip, typed

_NAME = re.compile(r"<tool_call>\s*([^<\s]+)")
_ARGUMENT = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    if not (name := _NAME.match(text, at)):
        raise ValueError
    arguments, at = {}, name.end()
    while argument := _ARGUMENT.match(text, at):
        key, at = argument[1].strip(), argument.end()
        arguments[key] = typed(argument[2], schemas, name[1], key)
    if (end := skip(text, at, "</tool_call>")) == at:
        raise ValueError
    return [ToolCall(name[1], arguments)], end


FORMAT = Format(("<tool_call>",), read)
