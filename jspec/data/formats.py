"""The formats of input. Each gives its rows' first lines, and their fields or what is wrong."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import IO, Any

from jspec.api.config.options import alternatives
from jspec.api.sampling_params import SamplingParams
from jspec.data.rows import FIELDS, PROMPT_KEYS, Content
from jspec.utils.errors import RequestError, SetupError
from jspec.utils.extras import require

MAX_ROW_CHARACTERS = 2**24
Entries = Iterator[tuple[int, Content]]

_KINDS = {field.name: list(alternatives(field.type)) for field in fields(SamplingParams)}
_NO_DELIMITER = "\x1f"
_MARK = "\ufeff"  # Of byte order. Any line can begin with one, once files have been joined.


def _text_file(file: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(file, "utf-8-sig")


def _lines(text: IO[str], read: Callable[[str], Content]) -> Entries:
    for number in itertools.count(1):
        if not (line := text.readline(MAX_ROW_CHARACTERS + 1)):
            return
        if len(line.removesuffix("\n")) > MAX_ROW_CHARACTERS:
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_CHARACTERS)
            yield number, RequestError(f"It is over {MAX_ROW_CHARACTERS:,} characters. Shorten it.")
        elif (line := line.removesuffix("\n").lstrip(_MARK)).strip():
            yield number, read(line)


def _key(name: str) -> str:
    """People write max_tokens as Max Tokens."""
    return "_".join(name.lower().split())


def _named(given: Mapping[str, Any]) -> Content:
    named = {_key(key): _whole(value) for key, value in given.items() if value is not None}
    if len(named) < sum(value is not None for value in given.values()):
        return RequestError("Two of its keys differ only in case. Keep one.")
    return named


def _whole(value: Any) -> Any:
    """pandas turns a column of integers with gaps into floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _json(file: IO[bytes]) -> Entries:
    """A value on each line, or else one list, whose items count as its lines."""
    text = _text_file(file)
    start = text.read(1024).lstrip()
    text.seek(0)
    if start.startswith("["):
        try:
            yield from enumerate(map(_json_row, json.load(text)), 1)
            return
        except (ValueError, RecursionError) as error:
            if start.partition("\n")[0].strip() == "[":
                raise SetupError(f"its list is not valid JSON ({error}). Correct it.") from error
            text.seek(0)
    yield from _lines(text, _json_line)


def _json_line(line: str) -> Content:
    try:
        return _json_row(json.loads(line.strip()))
    except (ValueError, RecursionError) as error:
        return RequestError(f"It is not valid JSON ({error}). Write one object on each line.")


def _json_row(value: Any) -> Content:
    match value:
        case dict():
            return _named(value)
        case str():
            return {"prompt": value}
        case list():
            return {"messages": value}
    return RequestError('It is not an object. Write one like {"prompt": "Hello"} on each line.')


def _csv(file: IO[bytes]) -> Entries:
    lines = (line.lstrip(_MARK) for line in _text_file(file))
    before, header = next(
        (
            (n, line)
            for n, line in enumerate(lines, 1)
            if line.strip(",; \t\n") and line[:4] != "sep="
        ),
        (0, "prompt"),
    )
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    delimiter, names = _columns(header)
    spaced, (body, copies) = f"{delimiter} " in header, itertools.tee(lines)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        done = reader.line_num
        line, cells = before + done + 1, []
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > done + 1:  # Nobody can tell where the next row begins.
                raise SetupError(
                    f"a quote opens on line {line}, and is not closed. Close it."
                ) from error
            yield (
                line,
                RequestError(f'It is not valid CSV ({error}). Write a quote in a cell as "".'),
            )
        written = "".join(itertools.islice(copies, reader.line_num - done))
        if any(map(str.strip, cells)):
            yield line, _csv_row(line, written, cells, names, delimiter)


def _csv_row(
    line: int, written: str, cells: list[str], names: list[str], delimiter: str
) -> Content:
    if delimiter == "\t" and any(_holds_rows(cell, len(names)) for cell in cells):
        raise SetupError(f"a quote on line {line} takes in the rows after it. Use JSON Lines.")
    keys = [_key(cell[:80]) for cell in cells]
    if [*filter(None, keys)] == [*filter(None, names)]:
        return RequestError("It repeats the header. Delete it.")
    if len({*keys} & FIELDS) > 1 and {*keys} & {*PROMPT_KEYS} and {*keys} <= {*FIELDS, *names, ""}:
        raise SetupError(f"line {line} is a header with other columns. Split the file there.")
    if any(map(str.strip, cells[len(names) :])):
        return RequestError(f"It has more cells than the header. Quote any {delimiter!r}.")
    return {
        name: _cell(name, cell, delimiter)
        for name, cell in zip(names, cells, strict=False)
        # Blanks are padding, unless they are quoted.
        if name and (cell.strip() or (cell and _is_text(name) and f'"{cell}"' in written))
    }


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


def _is_text(name: str) -> bool:
    return name in ("prompt", "system", "input", "stop", "prediction")


def _cell(name: str, text: str, delimiter: str) -> Any:
    """A cell that is not what its column needs stays text, for the option's own check to refuse."""
    kinds, word = _KINDS.get(name, []), text.strip()
    if name == "id":
        return word
    if name != "stop" and (_is_text(name) or not (kinds or name in PROMPT_KEYS)):
        return text
    if delimiter != "," and (float in kinds or (int in kinds and word.endswith(",0"))):
        word = word.replace(",", ".")
    try:
        value = (
            float(word) if float in kinds else json.loads(word.lower() if bool in kinds else word)
        )
    except (ValueError, RecursionError):
        return text
    if name == "stop":
        is_list = isinstance(value, list) and all(isinstance(stop, str) for stop in value)
        return value if is_list else text
    return _whole(value) if word.endswith(".0") else value  # "1.000" may mean a thousand.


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
    try:
        [values] = record.to_pylist()
    except (ValueError, OverflowError) as error:
        return RequestError(f"A value cannot be read ({error}). Use numbers, and text in UTF-8.")
    return _named(unread | values)


READERS: dict[str, Callable[[IO[bytes]], Entries]] = {
    "jsonl": _json,
    "csv": _csv,
    "parquet": _parquet,
    "text": lambda file: _lines(_text_file(file), lambda line: {"prompt": line}),
}
