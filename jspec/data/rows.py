"""A row of a file: its fields, and the prompt that they make."""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from jspec.api.config.options import suggest
from jspec.api.sampling_params import SAMPLING_KEYS
from jspec.data.cells import Cells
from jspec.utils.console import notice
from jspec.utils.errors import RequestError

PROMPT_KEYS = "messages", "conversations", "prompt_token_ids", "prompt"
"""If a row has several, the first is the fullest."""
PROMPT_FIELDS = frozenset({*PROMPT_KEYS, "system", "input", "tools"})
FIELDS = PROMPT_FIELDS | SAMPLING_KEYS | {"id", "lora", "custom_id", "method", "url", "body"}
MOST_NOTICES = 8
MAX_ROW_CHARACTERS = 2**24
MARK = "\ufeff"
"""Of byte order. Any line can begin with one, once files have been joined."""

Content = dict[str, Any] | RequestError
Entries = Iterator[tuple[int, Cells, Content]]
"""Of a file, with each row's first line."""
Asked = dict[str, Any]
"""Has `prompt`, `prompt_token_ids` or `messages`, and the last may come with `tools`."""

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's.


class Row(NamedTuple):
    number: int
    """From 1. A header and blank lines are not rows."""
    line: int
    cells: Cells
    content: Content
    """The job's fields, which the cells give."""
    file: str | None = None
    """Which of the input's files has that line, if it is a folder or a pattern."""

    @property
    def id(self) -> str | int:
        given = {} if isinstance(self.content, RequestError) else self.content
        name = given.get("custom_id", given.get("id"))
        return name if isinstance(name, str | int) else self.number


def read_prompt(content: dict[str, Any]) -> Asked:
    """What a row asks, with its `system`, `input` and `tools` in their places."""
    system, extra, tools = _text(content, "system"), _text(content, "input"), _tools(content)
    key = next((key for key in PROMPT_KEYS if key in content), None)
    match key, content.get(key or ""):
        case "prompt", str(text):
            text = "\n\n".join(filter(None, [text, extra]))
            if not (system or tools):
                return {"prompt": text}
            messages = [{"role": "user", "content": text}]
        case None, _:
            raise RequestError(f"It has {list(content)!r:.80}. Give it a prompt or messages.")
        case _ if extra:
            raise RequestError("Its input has no prompt in text to follow. Rename that field.")
        case ("prompt_token_ids", tokens) | ("prompt", [int(), *_] as tokens):
            if system or tools:
                raise RequestError("Token ids can have no system or tools. Rename that field.")
            return {"prompt_token_ids": tokens}
        case _, list(items):
            messages = list(map(_message, items))
        case _, value:
            raise RequestError(f"{key} is {value!r:.80}. Give text, or a list of messages.")
    first = {"role": "system", "content": system}
    if system and messages[:1] != [first]:
        messages.insert(0, first)
    return {"messages": messages} | ({"tools": tools} if tools else {})


def name_unread(fields: Iterable[str], known: Collection[str], *, copied: bool = False) -> None:
    """A field that is `copied` to the output is named only if it looks like a slip."""
    for key in sorted(fields)[:MOST_NOTICES]:
        hint = suggest(key[:80], known)
        if (hint := hint if hint.endswith("?") else "") or not copied:
            fate = "only copied" if copied else "ignored"
            notice(f"The field {key!r:.80} is {fate}. {hint}".strip())


def _text(content: dict[str, Any], key: str) -> str:
    if not isinstance(value := content.get(key, ""), str):
        raise RequestError(f"{key} is {value!r:.80}. Make it text, or rename that field.")
    return value


def _tools(content: dict[str, Any]) -> list[Any]:
    """Tables, and ShareGPT's files, hold them as JSON in a string."""
    tools = content.get("tools") or []
    try:
        tools = json.loads(tools) if isinstance(tools, str) else tools
    except (ValueError, RecursionError) as error:
        raise RequestError(f"tools is not valid JSON ({error}). Correct it.") from error
    if not isinstance(tools, list):
        raise RequestError(f"tools is {tools!r:.80}. Make it a list.")
    return tools


def _message(item: Any) -> dict[str, Any]:
    match item:
        case {"role": str(role)}:
            return {**item, "role": _role(role)}
        case {"from": str(role), "value": str(content)}:
            return {"role": _role(role), "content": content}
    raise RequestError(f"{item!r:.80} is no message. Give it a role and its content.")


def _role(name: str) -> str:
    name = name.strip().lower()
    return _ROLES.get(name, name)
