"""Input that is in memory: a data frame, or a list of rows."""

import abc
import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from jspec.data.cells import plain
from jspec.data.columns import Columns, find, key_of
from jspec.data.formats import read_item
from jspec.data.rows import FIELDS, Row
from jspec.data.source import InputOptions
from jspec.utils.errors import SetupError


class Frame(abc.ABC):
    """Only the columns that a job reads are converted, so the rest may hold anything."""

    def __init__(self, table: Any, names: Iterable[Any]) -> None:
        self._table, given = table, list(names)
        self.names = {str(name): name for name in given}
        if len(self.names) < len(given):
            raise SetupError("The table has two columns with one name. Rename one.")

    def rows(self, columns: Columns) -> list[Row]:
        if problem := columns.problem(self.names):
            raise SetupError(f"Cannot read the table: {problem}")
        named = {find(name, self.names) for name in columns.named}
        fields = () if columns.of_prompt else FIELDS
        names = [name for name in self.names if name in named or key_of(name) in fields]
        values = zip(*(map(_cell, self._column(self.names[name])) for name in names), strict=True)
        cells = (dict(zip(names, each, strict=True)) for each in values)
        return [Row(n, n, each, columns.read(each)) for n, each in enumerate(cells, 1)]

    @abc.abstractmethod
    def extended(self, arrays: Mapping[str, Any]) -> Any:
        """A copy, with these of Arrow's arrays as further columns."""

    @abc.abstractmethod
    def _column(self, name: Any) -> Iterable[Any]: ...


class _Pandas(Frame):
    def extended(self, arrays: Mapping[str, Any]) -> Any:
        import pyarrow

        pandas = sys.modules["pandas"]
        with_gaps = {pyarrow.int64(): pandas.Int64Dtype(), pyarrow.bool_(): pandas.BooleanDtype()}
        added = pyarrow.table(arrays).to_pandas(types_mapper=with_gaps.get)
        return pandas.concat([self._table, added.set_axis(self._table.index)], axis=1)

    def _column(self, name: Any) -> Iterable[Any]:
        return self._table[name].astype(object).where(self._table[name].notna(), None)


class _Arrow(Frame):
    def extended(self, arrays: Mapping[str, Any]) -> Any:
        table = self._table
        for name, array in arrays.items():
            table = table.append_column(name, array)
        return table

    def _column(self, name: Any) -> Iterable[Any]:
        return self._table[name].to_pylist()


class _Dict(Frame):
    def extended(self, arrays: Mapping[str, Any]) -> Any:
        return {**self._table, **{name: array.to_pylist() for name, array in arrays.items()}}

    def _column(self, name: Any) -> Iterable[Any]:
        return self._table[name]


def _cell(value: Any) -> Any:
    """Bytes may be a prompt's text."""
    return value if isinstance(value, bytes) else plain(value)


def open_frame(table: Any) -> Frame | None:
    """Whoever has a frame has imported its library."""
    if "pandas" in sys.modules and isinstance(table, sys.modules["pandas"].DataFrame):
        return _Pandas(table, table.columns)
    if "pyarrow" in sys.modules and isinstance(table, sys.modules["pyarrow"].Table):
        return _Arrow(table, table.column_names)
    if not isinstance(table, Mapping):
        return None
    are_lists = all(hasattr(c, "__len__") and not isinstance(c, str) for c in table.values())
    if not are_lists or len({*map(len, table.values())}) > 1:
        raise SetupError("The table's columns must be lists of one length.")
    return _Dict(table, table)


def rows_in_memory(data: Any, options: InputOptions) -> Iterable[Row]:
    """The items of a list are what the lines of a file of JSON may be."""
    if options.input_format or options.hf_subset or options.hf_split:
        raise SetupError("input_format, hf_subset and hf_split are for files. Drop them.")
    if (frame := open_frame(data)) is not None:
        return frame.rows(options)[: options.limit]
    if not isinstance(data, Iterable):
        raise SetupError(f"data is {data!r:.80}. Give a file's name, a data frame or a list.")
    items = enumerate(itertools.islice(data, options.limit), 1)
    return (Row(n, *read_item(n, plain(item), options)) for n, item in items)
