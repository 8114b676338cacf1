"""<invoke name="f"><parameter name="n">3</parameter></invoke>, several within one outer tag.

MiniMax-M2 writes this. DeepSeek marks each tag with a token, and says which values are text.
"""

import re

from jspec.protocol.tools.base import Format, Schemas, ToolCall
from jspec.protocol.tools.tagged import Tags

_NAME = r"""name=["']?([^"'>\n]+)["']?"""


def invocations(outer: str, mark: str = "", header: str = "") -> Format:
    """`mark` begins each tag's name. `header` is a pattern for what may come before a call."""
    head = re.compile(
        rf"(?:{header})?(?:<{mark}{outer}>\s*)?<{mark}invoke {_NAME}>"
        rf"(?=\s*(?:<{mark}parameter |</{mark}invoke>))"
    )
    tags = Tags(
        head=head.pattern,
        opener=rf'<{mark}parameter {_NAME}(?: string="(?:(?P<text>true)|false)")?>',
        closer=f"</{mark}parameter>",
        end=rf"</{mark}invoke>(?:\s*</{mark}{outer}>)?",
    )

    def read(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        if not (found := head.match(text, at)):
            raise ValueError
        arguments, end = tags.read(text, found.end(), schemas.get(found[1]))
        return [ToolCall(found[1], arguments)], end

    openers = f"<{mark}{outer}>", f"<{mark}invoke name="
    return Format(openers, read, head, (mark or f"</{outer}>",), interrupts=True)


MINIMAX_M2 = invocations("minimax:tool_call")
DEEPSEEK_V32 = invocations("function_calls", "\uff5cDSML\uff5c")
DEEPSEEK_V4 = invocations("tool_calls", "\uff5cDSML\uff5c")
