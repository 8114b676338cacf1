"""<|tool_call>call:f{n:3,city:<|"|>Oslo<|"|>}<tool_call|>

The arguments are JSON but for their keys, which are bare, and their strings, which have a token for
a quote and no escapes.
"""

import json
import re

from jspec.protocol.tools.base import DECODER, Format, Schemas, ToolCall, as_call, skip

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_HEAD = re.compile(r"<\|tool_call>\s*(?:call)?:([^\s{<]+)\s*(?=\{)")
_PIECE = re.compile(
    r'\s*+(?:<\|"\|>(?P<text>.*?)<\|"\|>|(?P<mark>[][{},:])|(?P<bare>[^][{},:<]++))', re.DOTALL
)


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    if not (head := _HEAD.match(text, at)):
        raise ValueError
    pieces, at = list[str](), head.end()
    while piece := _PIECE.match(text, at):
        at = piece.end()
        if bare := (piece["bare"] or "").strip():
            is_key = text.startswith(":", at)
            pieces.append(json.dumps(bare) if is_key else "null" if bare == "None" else bare)
        else:
            pieces.append(piece["mark"] or json.dumps(piece["text"]))
    call = as_call({"name": head[1], "arguments": DECODER.decode("".join(pieces))})
    return [call], skip(text, at, _CLOSE)


FORMAT = Format((_OPEN,), read, _HEAD, (_CLOSE, _QUOTE), interrupts=True)
