"""How a deployment talks: its model's names, its template, and how its answers are parsed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from jspec.loader.tokenizer import read_template
from jspec.protocol.tools import FORMATS
from jspec.utils.errors import SetupError


@dataclass(frozen=True)
class Dialect:
    chat_template: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    enable_auto_tool_choice: bool = False
    return_tokens_as_token_ids: bool = False

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        given = {name: flags[name] for name in cls.__dataclass_fields__ if name in flags}
        if "enable_auto_tool_choice" in given and "tool_call_parser" not in given:
            raise SetupError(
                "--enable-auto-tool-choice needs --tool-call-parser. "
                f"Add one of {', '.join(FORMATS)}."
            )
        if (template := given.get("chat_template")) is not None:
            given["chat_template"] = read_template(template)
        return cls(**given)
