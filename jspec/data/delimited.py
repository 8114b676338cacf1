"""CSV, with any of the usual delimiters."""

import csv
import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import IO, Any

from jspec.api.config.options import alternatives
from jspec.api.sampling_params import SamplingParams
from jspec.data.cells import Cells, whole
from jspec.data.columns import Columns, key_of
from jspec.data.rows import FIELDS, MARK, MAX_ROW_CHARACTERS, PROMPT_KEYS, Content, Entries
from jspec.utils.errors import RequestError, SetupError

_KINDS = {field.name: list(alternatives(field.type)) for field in fields(SamplingParams)}
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class _Header:
    names: list[str]
    keys: list[str]
    delimiter: str
    lines: int


def read_csv(file: IO[bytes], columns: Columns) -> Entries:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = (line.lstrip(MARK) for line in io.TextIOWrapper(file, "utf-8-sig", newline=""))
    filled = (
        (n, line) for n, line in enumerate(lines) if line.strip(",; \t\r\n") and line[:4] != "sep="
    )
    before, first = next(filled, (0, ""))
    if not first:
        return
    rest, trial = itertools.tee(itertools.chain([first], lines))
    header = _read_header(trial, columns)
    del trial  # Or it would hold every line.
    before += header.lines
    body, copies = itertools.tee(itertools.islice(rest, header.lines, None))
    spaced = f"{header.delimiter} " in first and f"{header.delimiter} " not in "".join(header.names)
    reader = csv.reader(body, delimiter=header.delimiter, strict=True, skipinitialspace=spaced)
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
            remedy = 'Write a quote in a cell as "".'
            yield line, {}, RequestError(f"It is not valid CSV ({error}). {remedy}")
        written = "".join(itertools.islice(copies, reader.line_num - done))
        if any(map(str.strip, cells)):
            named = _named(cells, header)
            problem = _problem(line, cells, header, columns)
            yield line, named, problem or _content(named, written, header.delimiter, columns)


def _read_header(lines: Iterator[str], columns: Columns) -> _Header:
    """The delimiter is the one that makes the prompt's columns. A single column has none."""
    widest: list[str] = []
    delimiters = _NO_DELIMITER, *",;\t|"
    for delimiter, copy in zip(delimiters, itertools.tee(lines, len(delimiters)), strict=True):
        reader = csv.reader(copy, delimiter=delimiter, skipinitialspace=True)
        try:
            names = next(reader)
        except csv.Error:
            continue
        if columns.problem(names) is None:
            keys = list(map(key_of, names))
            if len({*keys} - {""}) < len(keys) - keys.count(""):
                twice = next(key for key in keys if key and keys.count(key) > 1)
                raise SetupError(f"it has two columns named {twice!r}. Rename one.")
            return _Header(names, keys, delimiter, reader.line_num)
        widest = max(widest, names, key=len)
    raise SetupError(f"{columns.problem(widest)} The header must be its first line.")


def _named(cells: list[str], header: _Header) -> dict[str, str | None]:
    """A column with no name, such as the index that pandas writes, counts where it is filled."""
    pairs = itertools.zip_longest(header.names, cells[: len(header.names)])
    return {
        name if name.strip() else f"Unnamed: {index}": cell
        for index, (name, cell) in enumerate(pairs)
        if name.strip() or cell
    }


def _problem(line: int, cells: list[str], header: _Header, columns: Columns) -> RequestError | None:
    names, keys = header.keys, [key_of(cell[:80]) for cell in cells]
    if header.delimiter == "\t" and any(_holds_rows(cell, len(names)) for cell in cells):
        raise SetupError(f"a quote on line {line} takes in the rows after it. Use JSON Lines.")
    if [*filter(None, keys)] == [*filter(None, names)]:
        return RequestError("It repeats the header. Delete it.")
    if columns.of_prompt:
        is_header = len(names) > 1 and {*names} - {""} <= {*keys}
    else:
        known = {*keys} <= {*FIELDS, *names, ""} and len({*keys} & FIELDS) > 1
        is_header = known and not {*keys}.isdisjoint(PROMPT_KEYS)
    if is_header:
        raise SetupError(f"line {line} is a header with other columns. Split the file there.")
    if any(map(str.strip, cells[len(names) :])):
        return RequestError(f"It has more cells than the header. Quote any {header.delimiter!r}.")
    return None


def _holds_rows(cell: str, columns: int) -> bool:
    """Many programs write tabs with no quoting, so a cell may merely begin with a quote."""
    later = _unix(cell).split("\n")[1:]
    return bool(later) and all(line.strip().count("\t") == columns - 1 for line in later)


def _unix(text: str) -> str:
    """A prompt is the same whichever system saved it."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _content(cells: Cells, written: str, delimiter: str, columns: Columns) -> Content:
    def typed(texts: Cells) -> Content:
        pairs = ((key_of(name), text) for name, text in texts.items())
        return {
            key: _value(key, text, delimiter)
            for key, text in pairs
            # Blanks are padding, unless they are quoted.
            if text.strip() or (text and _is_text(key) and f'"{text}"' in _unix(written))
        }

    return columns.read({name: _unix(cell or "") for name, cell in cells.items()}, typed)


def _is_text(name: str) -> bool:
    return name in ("prompt", "system", "input", "stop", "prediction")


def _value(name: str, text: str, delimiter: str) -> Any:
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
    return whole(value) if word.endswith(".0") else value  # "1.000" may mean a thousand.
