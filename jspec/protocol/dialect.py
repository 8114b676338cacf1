"""How a deployment talks: its model's names, its template, and how its answers are parsed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from jspec.errors import SetupError
from jspec.flags import Parser, json_object
from jspec.protocol.splitter import REASONING_PARSERS
from jspec.protocol.tools import FORMATS


@dataclass(frozen=True)
class Dialect:
    chat_template: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    enable_auto_tool_choice: bool = False

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        given = {name: flags[name] for name in cls.__dataclass_fields__ if name in flags}
        if "enable_auto_tool_choice" in given and "tool_call_parser" not in given:
            raise SetupError(
                "--enable-auto-tool-choice needs --tool-call-parser. "
                f"Add one of {', '.join(FORMATS)}."
            )
        if (template := given.get("chat_template")) is not None and "{" not in template:
            try:
                given["chat_template"] = Path(template).expanduser().read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise SetupError(
                    f"Cannot read --chat-template {template} ({error}). Name a Jinja file in UTF-8."
                ) from error
        return cls(**given)


def add_dialect_flags(parser: Parser) -> None:
    add = parser.add_argument_group("templates and parsers").add_argument
    add("--chat-template", metavar="FILE", help="use this template, or this text of one")
    help = "the template's variables, unless a request sets them"
    add("--default-chat-template-kwargs", type=json_object, metavar="JSON", help=help)
    add("--reasoning-parser", choices=REASONING_PARSERS, help="take reasoning out of the content")
    add("--tool-call-parser", choices=FORMATS, help="how the model writes tool calls")
    help = "let the model decide whether to call a tool"
    add("--enable-auto-tool-choice", action="store_true", help=help)
