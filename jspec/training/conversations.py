"""What the target is asked, given the user's rows of prompts or conversations."""

import json
import os
from collections.abc import Iterable
from typing import Any

from jspec.data.memory import rows_in_memory
from jspec.data.rows import MOST_NOTICES, PROMPT_FIELDS, Content, Row, name_unread, read_prompt
from jspec.data.source import InputOptions, open_source
from jspec.utils.errors import RequestError, SetupError

Entry = dict[str, Any]
"""What a row asks, or else its `turns` that are answered already."""

_FIELDS = PROMPT_FIELDS | {"id", "turns"}


def read_entries(data: Any, options: InputOptions | None = None) -> list[Entry]:
    """Each distinct one, in order. A repeat could be trained on and held out at once."""
    options = options or InputOptions()
    if not isinstance(data, str | os.PathLike):
        return _distinct("data", rows_in_memory(data, options))
    with open_source(os.fspath(data), options) as source:
        return _distinct(source.name, source.rows())


def _distinct(name: str, rows: Iterable[Row]) -> list[Entry]:
    entries, unread = {}, set[str]()
    for row in rows:
        try:
            entry = _entry(row.content)
        except RequestError as error:
            raise SetupError(f"{row.file or name}, line {row.line}: {error}") from error
        entries[json.dumps(entry)] = entry
        if isinstance(row.content, dict) and len(unread) < MOST_NOTICES:
            unread |= row.content.keys() - _FIELDS
    if len(entries) < 2:
        raise SetupError(f"{name} has {len(entries)} distinct prompts. Training takes thousands.")
    name_unread(unread, _FIELDS)
    return list(entries.values())


def _entry(content: Content) -> Entry:
    match content:
        case RequestError():
            raise content
        case {"turns": [] | [[list(), list()], *_] as turns} if turns or len(content) == 1:
            if not all(isinstance(t, list) and len(t) == 2 and all(map(_ids, t)) for t in turns):
                raise RequestError("Its turns are damaged. Delete it.")
            return {"turns": turns}
    match asked := read_prompt(content):
        case {"messages": messages}:
            return asked | {"messages": _without_replies(messages)}
        case {"prompt_token_ids": tokens} if not _ids(tokens):
            raise RequestError("prompt_token_ids must be a list of integers.")
        case {"prompt": text} if not text.strip():
            raise RequestError("Its prompt is blank. Delete it.")
    return asked


def _without_replies(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The user's messages, and what sets the scene for them."""
    asks = [n for n, message in enumerate(messages) if message["role"] == "user"]
    return [
        message
        for n, message in enumerate(messages[: asks[-1] + 1] if asks else [])
        if n < asks[0] or message["role"] in ("user", "system", "developer")
    ]


def _ids(tokens: Any) -> bool:
    return isinstance(tokens, list) and bool(tokens) and all(type(t) is int for t in tokens)
