"""Arguments that are written as bare text, whose types only the tool's schema can tell."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from jspec.protocol.tools.base import DECODER

_WORDS = {"true": True, "false": False, "null": None}
_KINDS = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_STRING_KEYS = {"pattern", "minLength", "maxLength", "format"}


class Parameters:
    """A tool's schema, which may be malformed in any way."""

    def __init__(self, schema: Any) -> None:
        self._root = schema
        self._objects = list(self._parts(schema, set()))

    def __contains__(self, name: str) -> bool:
        return bool(self._declared(name))

    def typed(self, name: str, text: str) -> Any:
        """The reading that its schema allows, or failing that, the one of an allowed type."""
        others = (part.get("additionalProperties") for part in self._objects)
        patterned = (
            s for part in self._objects for s in _table(part, "patternProperties").values()
        )
        schemas = self._declared(name) or [s for s in [*others, *patterned] if isinstance(s, dict)]
        readings = _readings(text)
        listed = (part for schema in schemas for part in self._parts(schema, set()))
        if any(text in _options(part) for part in listed):
            return text
        for exactly in True, False:
            for value in readings:
                if any(self._fits(schema, value, exactly, {}) for schema in schemas):
                    return value
        return readings[0]

    def _declared(self, name: str) -> list[Any]:
        tables = (_table(part, "properties") for part in self._objects)
        return [table[name] for table in tables if name in table]

    def _parts(self, schema: Any, seen: set[int]) -> Iterator[Mapping[str, Any]]:
        """The schema, and all that it refers to or combines."""
        if isinstance(schema, Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            combined = [part for key in ("allOf", "anyOf", "oneOf") for part in _list(schema, key)]
            for part in self._target(schema), *combined, schema.get("then"), schema.get("else"):
                yield from self._parts(part, seen)

    def _fits(self, schema: Any, value: Any, exactly: bool, known: dict[int, bool]) -> bool:
        """By its type, and if `exactly`, by the listed values too."""
        if not isinstance(schema, Mapping):
            return schema is not False
        if id(schema) not in known:
            known[id(schema)] = True  # For a schema that refers to itself.
            fits = functools.partial(self._fits, value=value, exactly=exactly, known=known)
            choices = filter(None, (_list(schema, key) for key in ("anyOf", "oneOf")))
            known[id(schema)] = (
                _fits_itself(schema, value, exactly)
                and all(map(fits, [self._target(schema), *_list(schema, "allOf")]))
                and all(any(map(fits, choice)) for choice in choices)
            )
        return known[id(schema)]

    def _target(self, schema: Mapping[str, Any]) -> Any:
        if not str(pointer := schema.get("$ref")).startswith("#"):
            return None
        target = self._root
        with contextlib.suppress(LookupError, TypeError, ValueError):
            for step in unquote(str(pointer)).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
            return target
        return None


def _readings(text: str) -> list[Any]:
    """As JSON, or a word as Python prints it; and then as the text itself."""
    if (word := text.strip()) == "None" or word.lower() in _WORDS:
        return [_WORDS.get(word.lower()), text]
    with contextlib.suppress(ValueError, RecursionError):
        if not isinstance(value := DECODER.decode(text), str):
            return [value, text]
    return [text]


def _fits_itself(schema: Mapping[str, Any], value: Any, exactly: bool) -> bool:
    if value is None and schema.get("nullable"):
        return True
    if options := _options(schema):
        return any(_kind(o) == _kind(value) and (o == value or not exactly) for o in options)
    kinds = _list(schema, "type") or ["string"] * bool(_STRING_KEYS & schema.keys())
    if _kind(value) == "number" and "integer" in kinds and (value % 1 == 0 or not exactly):
        return True
    return not kinds or _kind(value) in kinds


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), "number")


def _options(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _list(schema, "enum")


def _list(schema: Mapping[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else [value] * bool(value)


def _table(schema: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return value if isinstance(value := schema.get(key), Mapping) else {}
