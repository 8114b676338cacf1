"""The formats of input. Each gives its rows' first lines, their cells, and what those ask."""

import io
import itertools
import json
from collections.abc import Callable
from typing import IO, Any

from jspec.data.cells import ArrowCells, Cells
from jspec.data.columns import Columns, fields_of, key_of
from jspec.data.delimited import read_csv
from jspec.data.rows import FIELDS, MARK, MAX_ROW_CHARACTERS, Content, Entries
from jspec.utils.errors import RequestError, SetupError
from jspec.utils.extras import require


def _entry(line: int, cells: Cells | RequestError, columns: Columns) -> tuple[int, Cells, Content]:
    if isinstance(cells, RequestError):
        return line, {}, cells
    return line, cells, columns.read(cells)


def _lines(text: IO[str], read: Callable[[str], Cells | RequestError], columns: Columns) -> Entries:
    for number in itertools.count(1):
        if not (line := text.readline(MAX_ROW_CHARACTERS + 1)):
            return
        if len(line.removesuffix("\n")) > MAX_ROW_CHARACTERS:
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_CHARACTERS)
            problem = f"It is over {MAX_ROW_CHARACTERS:,} characters. Shorten it."
            yield number, {}, RequestError(problem)
        elif (line := line.removesuffix("\n").lstrip(MARK)).strip():
            yield _entry(number, read(line), columns)


def _text(file: IO[bytes], columns: Columns) -> Entries:
    return _lines(io.TextIOWrapper(file, "utf-8-sig"), lambda line: {"prompt": line}, columns)


def _json(file: IO[bytes], columns: Columns) -> Entries:
    """A value on each line, or else one list, whose items count as its lines."""
    text = io.TextIOWrapper(file, "utf-8-sig")
    filled = filter(str.strip, iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""))
    first = next(filled, "").strip()
    is_list = first.startswith("[") and (
        isinstance(_json_line(first), RequestError) or next(filled, None) is None
    )
    text.seek(0)
    if is_list:
        try:
            items = json.load(text)
        except (ValueError, RecursionError) as error:
            if first == "[":
                raise SetupError(f"its list is not valid JSON ({error}). Correct it.") from error
            text.seek(0)
        else:
            yield from (read_item(n, item, columns) for n, item in enumerate(items, 1))
            return
    yield from _lines(text, _json_line, columns)


def read_item(number: int, item: Any, columns: Columns) -> tuple[int, Cells, Content]:
    return _entry(number, _json_row(item), columns)


def _json_line(line: str) -> Cells | RequestError:
    try:
        return _json_row(json.loads(line.strip()))
    except (ValueError, RecursionError) as error:
        return RequestError(f"It is not valid JSON ({error}). Write one object on each line.")


def _json_row(value: Any) -> Cells | RequestError:
    match value:
        case dict():
            return value
        case str():
            return {"prompt": value}
        case [int(), *_]:
            return {"prompt_token_ids": value}
        case list():
            return {"messages": value}
    return RequestError('It is not an object. Write one like {"prompt": "Hello"} on each line.')


def read_parquet(file: IO[bytes], columns: Columns, partition: Cells | None = None) -> Entries:
    """`partition` has further cells, which every row shares."""
    require("parquet", "pyarrow", purpose="Parquet")
    import pyarrow.parquet

    def fields(cells: Cells) -> Content:
        return fields_of({name: cells[name] if key_of(name) in FIELDS else "" for name in cells})

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        schema, numbers = table.schema_arrow, itertools.count(1)
        names = schema.names
        if len({*names}) < len(names):
            raise SetupError("it has two columns with one name. Rename one.")
        shared = {name: value for name, value in (partition or {}).items() if name not in names}
        if columns.named and (problem := columns.problem([*names, *shared])):
            raise SetupError(problem)
        for batch in table.iter_batches(256, use_threads=False):
            arrays = dict(zip(names, batch.columns, strict=True))
            arrays |= {k: pyarrow.array([v] * len(batch), "string") for k, v in shared.items()}
            for cells in (ArrowCells(arrays, index, schema) for index in range(len(batch))):
                yield next(numbers), cells, columns.read(cells, fields)
    except (pyarrow.ArrowException, OSError) as error:
        raise SetupError(f"it is not whole Parquet ({error}). Write it again.") from error


READERS: dict[str, Callable[[IO[bytes], Columns], Entries]] = {
    "jsonl": _json,
    "csv": read_csv,
    "parquet": read_parquet,
    "text": _text,
}
