"""<|channel|>commentary to=functions.f<|message|>{"n": 3}, as `Channels` leaves gpt-oss's calls."""

import re

from jspec.protocol.tools.base import Format, Schemas, ToolCall, as_call, read_json
from jspec.text.reasoning import CALL, MESSAGE

_HEAD = re.compile(rf"{re.escape(CALL)}(?:functions\.)?([^\s<]+){re.escape(MESSAGE)}")


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    if not (head := _HEAD.match(text, at)):
        raise ValueError
    arguments, end = read_json(text, head.end())
    return [as_call({"name": head[1], "arguments": arguments})], end


FORMAT = Format((CALL,), read, _HEAD)
