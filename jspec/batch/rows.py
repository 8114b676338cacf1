"""The formats of input. Each gives its rows' first lines, and their fields or what is wrong."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import IO, Any, NamedTuple

from jspec.api.config.options import alternatives
from jspec.api.sampling_params import SAMPLING_KEYS, SamplingParams
from jspec.utils.errors import RequestError, SetupError
from jspec.utils.extras import require

MAX_ROW_CHARACTERS = 2**24
PROMPT_KEYS = "prompt", "messages", "prompt_token_ids"
FIELDS = {"id", *PROMPT_KEYS, *SAMPLING_KEYS, "custom_id", "method", "url", "body"}
Content = dict[str, Any] | RequestError
Entries = Iterator[tuple[int, Content]]

_KINDS = {field.name: list(alternatives(field.type)) for field in fields(SamplingParams)}
_NO_DELIMITER = "\x1f"


class Row(NamedTuple):
    number: int
    """From 1. A header and blank lines are not rows."""
    line: int
    content: Content

    @property
    def id(self) -> str | int:
        given = {} if isinstance(self.content, RequestError) else self.content
        name = given.get("custom_id", given.get("id"))
        return name if isinstance(name, str | int) else self.number


def _text_file(file: IO[bytes]) -> IO[str]:
    """A byte that is not UTF-8 spoils only its own row."""
    if b"\0" in file.read(1024):
        raise SetupError("it is not UTF-8 text. Save it as that, not as UTF-16 or a workbook.")
    file.seek(0)
    return io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")


def _lines(file: IO[bytes], read: Callable[[str], Content]) -> Entries:
    text = _text_file(file)
    for number in itertools.count(1):
        if not (line := text.readline(MAX_ROW_CHARACTERS + 1)):
            return
        if len(line.removesuffix("\n")) > MAX_ROW_CHARACTERS:
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_CHARACTERS)
            yield number, RequestError(f"It is over {MAX_ROW_CHARACTERS:,} characters. Shorten it.")
        elif line := line.strip():
            yield number, _undecodable(line) or read(line)


def _undecodable(text: str) -> RequestError | None:
    try:
        text.encode()
    except UnicodeError:
        return RequestError("It is not UTF-8. Save the file as that.")
    return None


def _key(name: str) -> str:
    """People write max_tokens as Max Tokens."""
    return "_".join(name.lower().split())


def _named(given: Mapping[str, Any]) -> Content:
    named = {_key(key): value for key, value in given.items() if value is not None}
    if len(named) < sum(value is not None for value in given.values()):
        return RequestError("Two of its keys differ only in case. Keep one.")
    return named


def _json_line(line: str) -> Content:
    if line == "[":
        raise SetupError(
            "it is one JSON list. Write an object on each line, as `jq -c '.[]'` does."
        )
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        return RequestError(f"It is not valid JSON ({error}). Write one object on each line.")
    if not isinstance(value, dict):
        return RequestError('It is not an object. Write one like {"prompt": "Hello"} on each line.')
    return _named(value)


def _csv(file: IO[bytes]) -> Entries:
    text = _text_file(file)
    before, header = next(
        (
            (n, line)
            for n, line in enumerate(text, 1)
            if line.strip(",; \t\n") and line[:4] != "sep="
        ),
        (0, "prompt"),
    )
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    delimiter, names = _columns(header)
    spaced = f"{delimiter} " in header
    reader = csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        line = before + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if before + reader.line_num > line:  # Nobody can tell where the next row begins.
                raise SetupError(
                    f"a quote opens on line {line}, and is not closed. Close it."
                ) from error
            yield (
                line,
                RequestError(f'It is not valid CSV ({error}). Write a quote in a cell as "".'),
            )
            continue
        if delimiter == "\t" and any(_holds_rows(cell, len(names)) for cell in cells):
            raise SetupError(f"a quote on line {line} takes in the rows after it. Use JSON Lines.")
        if any(map(str.strip, cells[len(names) :])):
            yield line, RequestError(f"It has more cells than the header. Quote any {delimiter!r}.")
        elif any(map(str.strip, cells)):
            given = {
                name: cell
                for name, cell in zip(names, cells, strict=False)
                if name and cell.strip()
            }
            typed = {name: _cell(name, cell, delimiter) for name, cell in given.items()}
            yield line, _undecodable("".join(cells)) or typed


def _holds_rows(cell: str, columns: int) -> bool:
    """Many programs write tabs with no quoting, so a cell may merely begin with a quote."""
    later = cell.split("\n")[1:]
    return bool(later) and all(line.strip().count("\t") == columns - 1 for line in later)


def _columns(header: str) -> tuple[str, list[str]]:
    """The delimiter is the one that makes a column of prompts. A single column has none."""
    for delimiter in _NO_DELIMITER, *",;\t|":
        [cells] = csv.reader([header], delimiter=delimiter, skipinitialspace=True)
        names = list(map(_key, cells))
        if set(names) & set(PROMPT_KEYS):
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise SetupError(f"it has two columns named {twice[0]!r}. Rename one.")
            return delimiter, names
    raise SetupError(f"its header, {header.strip()!r:.80}, names no prompt or messages. Add that.")


def _cell(name: str, text: str, delimiter: str) -> Any:
    """A cell that is not what its column needs stays text, for the option's own check to refuse."""
    kinds, word = _KINDS.get(name, []), text.strip()
    if name == "id":
        return word
    if not (kinds or name in PROMPT_KEYS[1:]) or name == "prediction":
        return text
    if float in kinds and delimiter != ",":
        word = word.replace(",", ".")
    try:
        value = (
            float(word) if float in kinds else json.loads(word.lower() if bool in kinds else word)
        )
    except (ValueError, RecursionError):
        return text
    if str in kinds and not isinstance(value, list):
        return text
    return int(value) if int in kinds and word.endswith(".0") else value  # As pandas writes them.


def _parquet(file: IO[bytes]) -> Entries:
    require("parquet", "pyarrow", purpose="Parquet")
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20)
        names = table.schema_arrow.names
        unread = {name: "" for name in names if _key(name) not in FIELDS}
        batches = table.iter_batches(256, columns=[name for name in names if name not in unread])
        records = (batch.slice(index, 1) for batch in batches for index in range(len(batch)))
        for number, record in enumerate(records, 1):
            yield number, _parquet_row(record, unread)
    except (pyarrow.ArrowException, OSError) as error:
        raise SetupError(f"it is not whole Parquet ({error}). Write it again.") from error


def _parquet_row(record: Any, unread: dict[str, str]) -> Content:
    """pandas turns a column of integers with gaps into floats."""
    try:
        [values] = record.to_pylist()
    except (ValueError, OverflowError) as error:
        return RequestError(f"A value cannot be read ({error}). Use numbers, and text in UTF-8.")
    whole = {k: int(v) for k, v in values.items() if isinstance(v, float) and v.is_integer()}
    return _named(unread | values | whole)


READERS: dict[str, Callable[[IO[bytes]], Entries]] = {
    "jsonl": lambda file: _lines(file, _json_line),
    "csv": _csv,
    "parquet": _parquet,
    "text": lambda file: _lines(file, lambda line: {"prompt": line}),
}
