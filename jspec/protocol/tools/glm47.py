"""<tool_call>f<arg_key>n</arg_key><arg_value>3</arg_value></tool_call>"""

import re

from jspec.protocol.tools.base import Format, Schemas, ToolCall
from jspec.protocol.tools.tagged import Tags

_HEAD = re.compile(r"<tool_call>\s*([^<\s]+)\s*(?=<arg_key>|</tool_call>)")
_TAGS = Tags(
    head=_HEAD.pattern,
    opener=r"<arg_key>([^<]*)</arg_key>\s*<arg_value>",
    closer="</arg_value>",
    end="</tool_call>",
)
_MARKUP = "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    if not (head := _HEAD.match(text, at)):
        raise ValueError
    arguments, end = _TAGS.read(text, head.end(), schemas.get(head[1]))
    return [ToolCall(head[1], arguments)], end


FORMAT = Format(("<tool_call>",), read, _HEAD, _MARKUP, interrupts=True)
