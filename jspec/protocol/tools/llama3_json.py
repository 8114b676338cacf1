"""{"name": "f", "parameters": {"n": 3}}, perhaps after <|python_tag|>, with ; between calls."""

from jspec.protocol.tools.base import Format, Schemas, ToolCall, as_call, read_json, skip

_TAG = "<|python_tag|>"


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    value, at = read_json(text, skip(text, at, _TAG))
    return [as_call(value)], skip(text, at, ";", "<|eom_id|>")


FORMAT = Format((_TAG, "{"), read, tags=("<|eom_id|>",), leading=True)
