"""The user's file of prompts or conversations."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jspec.utils.errors import SetupError

Entry = dict[str, Any]
"""Has one key: `prompt`, `prompt_token_ids`, `messages`, or `turns` that are answered already."""

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's.
_FORMS = 'Give it a "prompt", "messages", "conversations" or "prompt_token_ids".'


def read_entries(path: Path) -> list[Entry]:
    """Each distinct one, in order. A repeat could be trained on and held out at once."""
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json", ".txt"):
        raise SetupError(f"Cannot tell the format of {path}. Use .jsonl, .json or .txt.")
    entries = {}
    try:
        for place, value in _values(path):
            entry = _entry(value)
            if entry is None:
                raise SetupError(f"{path}, {place}: {value!r:.80} is no prompt. {_FORMS}")
            entries[json.dumps(entry)] = entry
    except UnicodeError as error:
        raise SetupError(f"{path} is not UTF-8 ({error}). Save it as that.") from error
    except OSError as error:
        raise SetupError(f"Cannot read {path} ({error.strerror}). Check its name.") from error
    if len(entries) < 2:
        raise SetupError(f"{path} has {len(entries)} distinct prompts. Training takes thousands.")
    return list(entries.values())


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    suffix = path.suffix.lower()
    with path.open(encoding="utf-8-sig") as file:
        if suffix == ".json":
            values = _parse(file.read(), f"{path}", "Write one list, or name JSON Lines .jsonl")
            if not isinstance(values, list):
                raise SetupError(f"{path} must hold a list. Put its prompts in one.")
            yield from ((f"item {number}", value) for number, value in enumerate(values, 1))
            return
        for number, line in enumerate(map(str.strip, file), 1):
            if line and suffix == ".txt":
                yield f"line {number}", line
            elif line:
                remedy = "Write one value on each line"
                yield f"line {number}", _parse(line, f"{path}, line {number},", remedy)


def _parse(text: str, where: str, remedy: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{where} is not valid JSON ({error}). {remedy}.") from error


def _entry(value: Any) -> Entry | None:
    if isinstance(value, dict):
        value = {key.lower(): item for key, item in value.items()}
    match value:
        case {"turns": [[list(), list()], *_] as turns}:
            whole = all(isinstance(t, list) and len(t) == 2 and all(map(_ids, t)) for t in turns)
            return {"turns": turns} if whole else None
        case {"messages": list(items)} | {"conversations": list(items)} | list(items):
            messages = [_message(item) for item in items]
            return {"messages": _without_replies(messages)} if all(messages) else None
        case {"prompt_token_ids": tokens}:
            return {"prompt_token_ids": tokens} if _ids(tokens) else None
        case {"prompt": list(items)}:
            return _entry(items)
        case str(text) | {"prompt": str(text)}:
            return {"prompt": text} if text.strip() else None
    return None


def _without_replies(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The user's messages, and what sets the scene for the first."""
    roles = [message["role"] for message in messages]
    first = roles.index("user") if "user" in roles else 0
    return [message for n, message in enumerate(messages) if n < first or roles[n] == "user"]


def _message(item: Any) -> dict[str, Any]:
    match item:
        case {"role": str(role)}:
            return {**item, "role": _role(role)}
        case {"from": str(role), "value": str(content)}:
            return {"role": _role(role), "content": content}
    return {}


def _role(name: str) -> str:
    name = name.strip().lower()
    return _ROLES.get(name, name)


def _ids(tokens: Any) -> bool:
    return isinstance(tokens, list) and bool(tokens) and all(type(t) is int for t in tokens)
