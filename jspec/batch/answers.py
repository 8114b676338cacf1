"""The columns that a table gains from its rows' results."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jspec.api.structured import StructuredOutputsParams
from jspec.batch.survey import kind_of
from jspec.data.cells import as_text
from jspec.protocol.responses import Json
from jspec.utils.errors import SetupError

Kind = str | list[str]
"""The name of one of Arrow's types. In a list, it is that of a list's items."""
_OF_JSON = {"string": "string", "integer": "int64", "number": "double", "boolean": "bool"}
_FITS = {"int64": ("int", "long"), "double": ("int", "long", "float"), "bool": ("bool",)}
_PARSED = "parsed"


class _Column(NamedTuple):
    name: str
    kind: Kind
    read: Callable[[Json], Any]


class AnswerColumns:
    """They depend on what is asked and never on what is answered, so every shard has the same.

    `settings` are the job's, `fields` are the options that rows set, and `taken` are the input's
    own columns.
    """

    def __init__(
        self, settings: Mapping[str, Any], fields: Collection[str], taken: Collection[str]
    ) -> None:
        self._parses = bool(settings.get("json_columns"))
        if self._parses and settings.get("choices"):
            raise SetupError("--choices makes no JSON. Drop --json-columns.")
        self._columns = list(_columns(settings, fields))
        names = [f"{settings.get('column_prefix') or ''}{column.name}" for column in self._columns]
        self.kinds = {name: c.kind for name, c in zip(names, self._columns, strict=True)}
        if len(self.kinds) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise SetupError(f"Two added columns would be named {twice!r}. Rename that property.")
        if both := [name for name in names if name in taken]:
            raise SetupError(
                f"The input has a column {both[0]!r}, and the answers would add another. "
                "Tell them apart with --column-prefix new_."
            )

    def values(self, result: Json) -> list[Any]:
        if "error" not in result and self._parses:
            result = result | {_PARSED: _parse(result["text"])}
        return [
            column.read(result) if "error" not in result or column.name == "error" else None
            for column in self._columns
        ]

    def arrays(self, results: Sequence[Json]) -> dict[str, Any]:
        """Arrow's, by name."""
        import pyarrow

        rows = list(map(self.values, results))
        return {
            name: pyarrow.array([_encodable(row[index]) for row in rows], _arrow_type(kind))
            for index, (name, kind) in enumerate(self.kinds.items())
        }


def _columns(settings: Mapping[str, Any], fields: Collection[str]) -> Iterator[_Column]:
    def copied(name: str, kind: Kind) -> _Column:
        return _Column(name, kind, lambda result: result.get(name))

    def is_asked(name: str, usual: Any = None) -> bool:
        return name in fields or settings.get(name, usual) != usual

    def of_choice(name: str, key: str, choice: str) -> _Column:
        return _Column(f"{name}_{choice}", "double", lambda result: result[key][choice])

    if choices := settings.get("choices"):
        yield copied("choice", "string")
        yield from (of_choice("probability", "probabilities", choice) for choice in choices)
        yield from (of_choice("logprob", "choice_logprobs", choice) for choice in choices)
        yield from (copied("prompt_tokens", "int64"), copied("error", "string"))
        return
    yield _Column("generated_text", "string", lambda result: result["text"])
    if settings.get("json_columns"):
        yield from _properties(settings.get("structured_outputs"))
    if is_asked("n", 1):
        yield _Column("samples", ["string"], lambda r: [s["text"] for s in r.get("samples", [r])])
    if is_asked("skip_tokenizer_init", False) or is_asked("detokenize", True):
        yield copied("token_ids", ["int64"])
    if is_asked("logprobs"):
        yield copied("cumulative_logprob", "double")
    if is_asked("prompt_logprobs"):
        yield copied("cumulative_prompt_logprob", "double")
    yield copied("finish_reason", "string")
    yield copied("prompt_tokens", "int64")
    yield copied("completion_tokens", "int64")
    yield copied("error", "string")


def _properties(form: Any) -> Iterator[_Column]:
    form = StructuredOutputsParams(**form) if isinstance(form, Mapping) else form
    schema = _parse(form.source[1]) if form is not None and form.json else {}
    if not (properties := schema.get("properties")) or not isinstance(properties, dict):
        raise SetupError(
            "--json-columns makes a column of each of a schema's properties, and there are none. "
            """Add --structured-outputs '{"json": SCHEMA}'."""
        )

    def column(name: str, kind: Kind | None) -> _Column:
        return _Column(name, kind or "string", lambda r: _fitted(r[_PARSED].get(name), kind))

    return (column(name, _kind(part, schema)) for name, part in properties.items())


def _kind(part: Any, schema: Json, depth: int = 4) -> Kind | None:
    """None for what only JSON can hold. Pydantic's enums are $refs, and X | None is anyOf."""
    match part if depth else None:
        case {"$ref": str(path)}:
            inner: Any = schema
            for step in path.split("/")[1:]:
                inner = inner.get(step) if isinstance(inner, dict) else None
            return _kind(inner, schema, depth - 1)
        case {"anyOf": [one, {"type": "null"}] | [{"type": "null"}, one]}:
            return _kind(one, schema, depth - 1)
        case {"type": [one, "null"] | ["null", one]}:
            return _kind(part | {"type": one}, schema, depth - 1)
        case {"type": "array", "items": items}:
            kind = _kind(items, schema, depth - 1)
            return [kind] if isinstance(kind, str) else None
        case {"type": str(name)}:
            return _OF_JSON.get(name)
    return None


def _parse(text: str) -> Json:
    """An answer that `max_tokens` cut short has no properties."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _fitted(value: Any, kind: Kind | None) -> Any:
    if isinstance(kind, list):
        return [_fitted(item, kind[0]) for item in value] if isinstance(value, list) else None
    if kind not in _FITS:
        return None if value is None else as_text(value)
    if kind_of(value) not in _FITS[kind]:
        return None
    return float(value) if kind == "double" else value


def _encodable(value: Any) -> Any:
    """JSON can hold half of a character, which UTF-8 cannot."""
    if isinstance(value, list):
        return list(map(_encodable, value))
    return value.encode(errors="backslashreplace") if isinstance(value, str) else value


def _arrow_type(kind: Kind) -> Any:
    import pyarrow

    if isinstance(kind, list):
        return pyarrow.list_(_arrow_type(kind[0]))
    return pyarrow.type_for_alias(kind)
