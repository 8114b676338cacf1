"""Which of a table's columns make a row's prompt and its id."""

import functools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from jspec.api.config.options import option
from jspec.data.cells import Cells, as_text, whole
from jspec.data.rows import PROMPT_KEYS, Content
from jspec.utils.errors import RequestError, SetupError

_SLOT = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def key_of(name: str) -> str:
    """People write max_tokens as Max Tokens."""
    return "_".join(name.lower().split())


def find(name: str, names: Collection[str]) -> str | None:
    """The column that is meant."""
    return name if name in names else next((n for n in names if key_of(n) == key_of(name)), None)


def fields_of(cells: Cells) -> Content:
    named = {key_of(key): whole(value) for key, value in cells.items() if value is not None}
    if len(named) < sum(value is not None for value in cells.values()):
        return RequestError("Two of its keys differ only in case. Keep one.")
    return named


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Once the prompt's columns are named, the others are data, even one called temperature."""

    prompt_template: str | None = option(None, 'make each prompt from columns: "Rate: {review}"')
    prompt_column: str | None = option(None, "the column that holds each prompt")
    id_column: str | None = option(None, "the column that holds each row's id")

    def __post_init__(self) -> None:
        if self.prompt_template is not None and self.prompt_column is not None:
            raise SetupError("A prompt template contradicts a prompt column. Give one.")
        if self.prompt_template is not None and not self.of_prompt:
            raise SetupError("The prompt template names no column. Add one in braces: {review}.")

    @functools.cached_property
    def of_prompt(self) -> list[str]:
        if self.prompt_column is not None:
            return [self.prompt_column]
        return [*filter(None, _SLOT.findall(self.prompt_template or ""))]

    @functools.cached_property
    def named(self) -> list[str]:
        return self.of_prompt + ([] if self.id_column is None else [self.id_column])

    def lacking(self, names: Collection[str]) -> list[str]:
        return [name for name in self.named if find(name, names) is None]

    def problem(self, names: Collection[str]) -> str | None:
        """Why a table with these columns cannot be read, if it cannot."""
        if lacking := self.lacking(names):
            braces = ", or double a brace that is only text" * bool(self.prompt_template)
            return f"it has no column {lacking[0]!r:.80}. Name one of {_listed(names)}{braces}."
        if not self.of_prompt and not {*map(key_of, names)} & {*PROMPT_KEYS}:
            return (
                f"it names no prompt or messages among its columns, {_listed(names)}. Say where "
                "the prompt is, with --prompt-column or --prompt-template."
            )
        return None

    def read(self, cells: Cells, fields: Callable[[Cells], Content] = fields_of) -> Content:
        """`fields` reads a row whose columns are named as a job's fields are."""
        try:
            content = {"prompt": self._prompt(cells)} if self.of_prompt else fields(cells)
            if self.id_column is None or isinstance(content, RequestError):
                return content
            if not (name := as_text(value := _cell(self.id_column, cells)).strip()):
                raise RequestError(f"Its {self.id_column} is empty. Give it an id.")
        except RequestError as error:
            return error
        for key in {"custom_id", key_of(self.id_column)} - {*PROMPT_KEYS}:
            content.pop(key, None)
        return content | {"id": value if type(value) is int else name}

    def _prompt(self, cells: Cells) -> object:
        values = {name: _decoded(name, _cell(name, cells)) for name in self.of_prompt}
        texts = {name: as_text(value) for name, value in values.items()}
        if not any(map(str.strip, texts.values())):
            raise RequestError(f"It has nothing in {' or '.join(texts)}. Fill that in.")
        if self.prompt_template is not None:  # In one pass, so that no cell is read as a template.
            return _SLOT.sub(lambda m: texts[m[1]] if m[1] else m[0][0], self.prompt_template)
        [(name, value)] = values.items()
        return value if isinstance(value, list) else texts[name]


def _cell(name: str, cells: Cells) -> object:
    found = find(name, cells)
    return None if found is None else whole(cells[found])


def _decoded(name: str, value: object) -> object:
    """Some writers of Parquet store text as bytes."""
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeError as error:
        raise RequestError(f"Its {name} is bytes, and not UTF-8. Make it text.") from error


def _listed(names: Iterable[str]) -> str:
    return f"{', '.join(map(repr, names)):.300}"
