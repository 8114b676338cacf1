"""JSON schemas beyond what a grammar can enforce: loosened for it, and checked on the answer.

The schema is a client's, so checking has a time limit and fetches nothing.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

_SECONDS = 0.25
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_DATA = "const", "enum", "default", "examples"
_NAMED = "properties", "patternProperties", "$defs", "definitions", "dependentSchemas"

Schema = Mapping[str, Any]
Check = Callable[[Any], str]
"""Says what is wrong with a whole answer, which it is given as parsed JSON."""
Keyword = Callable[[Any, Any, Any, Schema], Any]


def loosened(schema: Any) -> Any:
    """As llguidance takes it: told to skip what it cannot enforce, and with no lookarounds."""
    if not isinstance(schema, dict):
        return schema
    kept = _without(schema, lambda key, value: key == "pattern" and _LOOKAROUND.search(str(value)))
    if '"unevaluatedProperties"' in (text := json.dumps(kept)) and '"patternProperties"' in text:
        return kept  # Checking the two together could not be timed, so llguidance refuses them.
    options = kept.get("x-guidance")
    return kept | {"x-guidance": (options if isinstance(options, dict) else {}) | {"lenient": True}}


def has_lookaround(schema: str) -> bool:
    return bool(_LOOKAROUND.search(schema))


def violation(schema: Schema, value: Any) -> str:
    """How `value` breaks `schema`, or nothing if it fits. Formats are left to the grammar."""
    import jsonschema
    import referencing

    deadline = time.thread_time() + _SECONDS

    def timed(keyword: Keyword) -> Keyword:
        def check(*arguments: Any) -> Any:
            if time.thread_time() > deadline:
                raise TimeoutError("that takes too long")
            return keyword(*arguments)

        return check

    usual = jsonschema.Draft202012Validator
    keywords = {name: timed(check) for name, check in {**usual.VALIDATORS, **_KEYWORDS}.items()}
    plain = _without(schema, lambda key, _: key == "$schema")  # It would undo `keywords`.
    validator = jsonschema.validators.extend(usual, keywords)
    try:
        error = next(validator(plain, registry=referencing.Registry()).iter_errors(value), None)
    except Exception as failure:  # A malformed schema can raise anything.
        return f"the answer cannot be checked against the schema: {failure}"
    if error is None:
        return ""
    return f"the answer breaks the schema's {error.validator} at {error.json_path}"


def _without(schema: Any, drops: Callable[[str, Any], Any]) -> Any:
    """A copy that lacks some keywords, at any depth."""
    if isinstance(schema, list):
        return [_without(part, drops) for part in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if not drops(key, value)}
    for key, value in kept.items():
        if key in _NAMED and isinstance(value, dict):
            kept[key] = {name: _without(part, drops) for name, part in value.items()}
        elif key not in _DATA:
            kept[key] = _without(value, drops)
    return kept


# jsonschema's own versions of these can take unbounded time, or round.


def _matches(pattern: str, text: str) -> bool:
    import regex

    return bool(regex.search(pattern, text, timeout=_SECONDS))


def _broken(is_broken: bool) -> Iterator[Exception]:
    import jsonschema

    if is_broken:
        yield jsonschema.ValidationError("")


def _pattern(_: Any, pattern: str, value: Any, schema: Schema) -> Iterator[Exception]:
    return _broken(isinstance(value, str) and not _matches(pattern, value))


def _unique_items(_: Any, wanted: bool, value: Any, schema: Schema) -> Iterator[Exception]:
    items = value if wanted and isinstance(value, list) else []
    return _broken(len(set(map(_hashable, items))) < len(items))


def _hashable(value: Any) -> Any:
    """1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(part)) for key, part in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


def _multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> Iterator[Exception]:
    is_number = validator.is_type(value, "number")
    return _broken(is_number and Fraction(json.dumps(value)) % Fraction(json.dumps(step)) != 0)


def _pattern_properties(validator: Any, patterns: Schema, value: Any, _: Schema) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        for pattern, part in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], part, key)


def _additional_properties(validator: Any, part: Any, value: Any, schema: Schema) -> Iterator[Any]:
    named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key not in named and not any(_matches(pattern, key) for pattern in patterns):
            yield from validator.descend(value[key], part, key)


_KEYWORDS: dict[str, Keyword] = {
    "pattern": _pattern,
    "uniqueItems": _unique_items,
    "multipleOf": _multiple_of,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
}
