"""Writes a finished table: the input's own cells, with the answers beside them."""

import codecs
import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

from jspec.batch.answers import AnswerColumns
from jspec.batch.survey import MAX_COLUMNS, Survey
from jspec.data.cells import ArrowCells, Cells, as_text, cell
from jspec.data.rows import Row
from jspec.protocol.responses import Json
from jspec.utils.errors import SetupError
from jspec.utils.extras import require

Kinds = Mapping[str, set[Any]]
Results = Iterable[tuple[Row, Json]]

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_NUMBER = re.compile(r" *[-+][.,]?\d[\d.,]*([eE][-+]?\d+)?%? *", re.ASCII)
_CHUNK_ROWS = 256
_GROUP_BYTES = 2**23
_TYPES = {"bool": {"bool"}, "int64": {"int", "long"}, "double": {"int", "float"}}
# Metadata that lists a file's columns. Its readers would see none that was added.
_LISTS_COLUMNS = re.compile(rb"(.*\.)?(row\.metadata|avro\.schema|iceberg\.schema|proto|thrift)\b")


def open_writer(
    format: str, found: Survey, added: AnswerColumns
) -> Callable[[IO[bytes], Results], None]:
    """Refuses now what could not be written at the end."""
    if len(columns := found.columns) > MAX_COLUMNS:
        raise SetupError(f"The input has over {MAX_COLUMNS:,} columns. End --output in .jsonl.")
    if format == "parquet":
        require("parquet", "pyarrow", purpose="Parquet")
        return functools.partial(_write_parquet, found, added)
    return functools.partial(_write_csv, "\t" if format == "tsv" else ",", columns, added)


def _write_csv(
    delimiter: str, columns: Kinds, added: AnswerColumns, file: IO[bytes], results: Results
) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"), delimiter=delimiter)
    writer.writerow(map(_inert, [*columns, *added.kinds]))
    for row, result in results:
        own = (cell(row.cells, name) for name in columns)
        writer.writerow(map(_inert, [*own, *added.values(result)]))


def _inert(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    text = as_text(value)
    is_formula = _FORMULA.match(text) and not (isinstance(value, float) or _NUMBER.fullmatch(text))
    return f"'{text}" if is_formula else text


def _write_parquet(found: Survey, added: AnswerColumns, file: IO[bytes], results: Results) -> None:
    import pyarrow.parquet

    types = {name: _common_type(kinds) for name, kinds in found.columns.items()}

    def as_table(chunk: list[tuple[Row, Json]]) -> Any:
        rows = [row.cells for row, _ in chunk]
        own = {name: _array(name, kind, rows) for name, kind in types.items()}
        return pyarrow.table(own | added.arrays([result for _, result in chunk]))

    with pyarrow.parquet.ParquetWriter(file, _with_metadata(as_table([]).schema, found)) as writer:
        for group in _groups(map(as_table, _chunks(iter(results)))):
            writer.write_table(pyarrow.concat_tables(group))


def _with_metadata(schema: Any, found: Survey) -> Any:
    """That of the input's first file, such as pandas' index, unless another has other types."""
    import pyarrow

    cells = found.first and found.first.cells
    if not isinstance(cells, ArrowCells) or any(len(kinds) > 1 for kinds in found.columns.values()):
        return schema
    notes = {field.name: field.metadata or {} for field in cells.schema}
    return pyarrow.schema(
        [field.with_metadata(notes.get(field.name, {})) for field in schema],
        {k: v for k, v in (cells.schema.metadata or {}).items() if not _LISTS_COLUMNS.match(k)},
    )


def _chunks(results: Iterator[tuple[Row, Json]]) -> Iterator[list[tuple[Row, Json]]]:
    while chunk := list(itertools.islice(results, _CHUNK_ROWS)):
        yield chunk


def _groups(tables: Iterable[Any]) -> Iterator[list[Any]]:
    group, size = [], 0
    for table in tables:
        group.append(table)
        if (size := size + table.nbytes) >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _common_type(kinds: set[Any]) -> Any:
    """The type that holds all of a column's values, or None if only text does."""
    import pyarrow

    if all(isinstance(kind, str) for kind in kinds):
        names = (name for name, held in _TYPES.items() if kinds - {"NoneType"} <= held)
        return None if kinds == {"NoneType"} else next(map(pyarrow.type_for_alias, names), None)
    try:
        schemas = [pyarrow.schema({"column": kind}) for kind in kinds]
        return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except pyarrow.ArrowException:
        return None


def _array(name: str, kind: Any, rows: list[Cells]) -> Any:
    import pyarrow

    if kind is None:
        values = (cell(cells, name) for cells in rows)
        texts = [v if v is None else as_text(v).encode(errors="backslashreplace") for v in values]
        return pyarrow.array(texts, pyarrow.string())
    arrows = [cells for cells in rows if isinstance(cells, ArrowCells)]
    if not arrows:
        return pyarrow.array([cells.get(name) for cells in rows], kind)
    parts = []
    for _, run in itertools.groupby(arrows, lambda cells: id(cells.columns)):
        first, *_ = batch = list(run)
        if name in first:
            parts.append(_take(first.columns[name], [cells.index for cells in batch]).cast(kind))
        else:
            parts.append(pyarrow.nulls(len(batch), kind))
    return pyarrow.chunked_array(parts, kind)


def _take(array: Any, indices: list[int]) -> Any:
    """By runs of neighbours, since Arrow's own `take` cannot do string views."""
    import pyarrow

    runs = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    pairs = (list(run) for _, run in runs)
    return pyarrow.concat_arrays([array.slice(run[0][1], len(run)) for run in pairs])
