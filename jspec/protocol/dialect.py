"""How a deployment talks: its model's names, its template, and how its answers are parsed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from jspec.protocol.tools import FORMATS
from jspec.utils.errors import SetupError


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
