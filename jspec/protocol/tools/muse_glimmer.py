"""A message to a tool, as `Recipients` leaves it. A call in any other message is only text.

<|start|>assistant to=f<|message|><atem:function_calls>
<atem:invoke name="f"><atem:parameter name="n">3</atem:parameter></atem:invoke>
</atem:function_calls>
"""

import re

from jspec.protocol.tools.base import Format, Schemas, ToolCall, skip_space
from jspec.protocol.tools.invoke import invocations
from jspec.text.reasoning import ADDRESS, MESSAGE

_HEADER = rf"{re.escape(ADDRESS)}[^\s<]+{re.escape(MESSAGE)}\s*"
_BODY = invocations("function_calls", "atem:", _HEADER)


def _meant(written: str, schemas: Schemas) -> str:
    """The template offers a tool `f` as `f.*`, and the model may fill that in: `f.f` or `f.get`."""
    first, _, rest = written.partition(".")
    if written in schemas or first not in schemas:
        return written
    has_siblings = any(name.startswith(f"{first}.") for name in schemas)
    return first if rest == first or not has_siblings else written


def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    calls = list[ToolCall]()
    while not calls or text.startswith(_BODY.openers, skip_space(text, at)):
        if not (head := _BODY.head.match(text, start := skip_space(text, at))):
            raise ValueError
        name = _meant(head[1], schemas)
        [call], at = _BODY.read(text, start, {head[1]: schemas.get(name, {})})
        calls.append(ToolCall(name, call.arguments))
    return calls, at


FORMAT = Format((ADDRESS,), read, _BODY.head)
