"""Flags that set one key of another's JSON, such as `--speculative-config.method mtp`."""

import json
from typing import Any


def set_key(whole: Any, path: list[str], word: str) -> dict[str, Any]:
    """`whole` with `word` at that path. Raises `ValueError` if it has another value there."""
    keys = json.loads(whole) if isinstance(whole, str) else whole
    if not isinstance(keys, dict) or not all(path):
        raise ValueError("it is no key of an object")
    key, rest = path[0].replace("-", "_"), path[1:]
    value = set_key(keys.get(key, {}), rest, word) if rest else _value(word)
    if not rest and keys.get(key, value) != value:
        raise ValueError(f"{key} is {keys[key]!r:.80} already")
    return keys | {key: value}


def _value(word: str) -> Any:
    try:
        return json.loads(word.lower() if word in ("True", "False") else word)
    except ValueError:
        return word
