"""What form an output must have."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from jspec.api.config.options import Keys, check_fields, field_names, option
from jspec.utils.errors import RequestError

MAX_GRAMMAR_CHARACTERS = 2**18
_KINDS = "json", "regex", "choice", "grammar", "json_object"


@dataclass(init=False)
class StructuredOutputsParams:
    """vLLM's. Give exactly one of the first five. All are keywords."""

    json: str | Mapping[str, Any] | None = option(None, "a JSON schema")
    regex: str | None = option(None, "a regular expression for the whole output")
    choice: Sequence[str] | None = option(None, "the texts that are allowed")
    grammar: str | None = option(None, "a grammar in Lark or GBNF")
    json_object: bool | None = option(None, "any JSON object")
    disable_any_whitespace: bool = option(False, "compact JSON")
    whitespace_pattern: str | None = option(None, "a regular expression for JSON's white space")

    def __init__(self, /, **options: Any) -> None:
        kept, problems = _KEYS.sort(options)
        for field in fields(self):
            setattr(self, field.name, kept.get(field.name, field.default))
        if problems := problems + (list(check_fields(self)) or list(self._conflicts())):
            raise RequestError(" ".join(problems))

    @property
    def source(self) -> tuple[str, str]:
        """Which kind of constraint it is, and its text."""
        if self.json_object:
            return "json", '{"type": "object"}'
        kind = self._given()[0]
        value = getattr(self, kind)
        return kind, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def _given(self) -> list[str]:
        return [kind for kind in _KINDS if getattr(self, kind) not in (None, False)]

    def _conflicts(self) -> Iterator[str]:
        choice = ["any"] if self.choice is None else self.choice
        if len(self._given()) != 1:
            yield f"structured_outputs takes exactly one of {', '.join(_KINDS)}."
        elif isinstance(choice, str) or not (choice and all(isinstance(c, str) for c in choice)):
            yield f"choice is {choice!r:.80}, but must be a list of strings."
        else:
            try:
                size = len((self.source[1] + (self.whitespace_pattern or "")).encode().decode())
            except (TypeError, ValueError, RecursionError) as error:
                yield f"structured_outputs must hold only JSON's types and valid text ({error})."
                return
            if size > MAX_GRAMMAR_CHARACTERS:
                yield (
                    f"The schema or grammar has {size:,} characters, with any whitespace_pattern. "
                    f"Shorten it to {MAX_GRAMMAR_CHARACTERS:,}."
                )


_KEYS = Keys(
    "structured_outputs",
    honoured=field_names(StructuredOutputsParams),
    meaningless=frozenset({"disable_fallback"}),
    unsupported={"disable_additional_properties": (False,), "structural_tag": ()},
)
