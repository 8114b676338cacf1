"""A row's own cells, under the names that its table gives them."""

import base64
import datetime
import json
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jspec.utils.errors import RequestError

Cells = Mapping[str, Any]
_DEEPEST = 200  # Python's stack ends not far beyond.


class ArrowCells(Mapping[str, Any]):
    """A row of Arrow's columns. A cell that is only copied never becomes a Python object."""

    def __init__(self, columns: Mapping[str, Any], index: int, schema: Any) -> None:
        self.columns, self.index, self.schema = columns, index, schema

    def __getitem__(self, name: str) -> Any:
        scalar = self.columns[name][self.index]
        try:
            return scalar.as_py()
        except (ValueError, OverflowError) as error:
            if str(scalar.type).startswith(("time", "date", "duration")):  # Beyond `datetime`.
                return scalar.cast("string").as_py()
            raise RequestError(
                f"A value cannot be read ({error}). Use numbers, and text in UTF-8."
            ) from error

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)


def whole(value: Any) -> Any:
    """pandas turns a column of integers with gaps into floats, and the gaps into NaN."""
    if not isinstance(value, float):
        return value
    return int(value) if value.is_integer() else None if math.isnan(value) else value


def plain(value: Any, depth: int = 0) -> Any:
    """In JSON's types."""
    match value:
        case np.ndarray() | np.number() | np.bool_():
            return plain(value.tolist(), depth)
        case float() if not math.isfinite(value):
            return None if math.isnan(value) else str(value)
        case None | str() | int() | float():
            return value
        case _ if depth > _DEEPEST:
            return reprlib.repr(value)
        case Mapping():
            return {str(name): plain(cell(value, name), depth + 1) for name in value}
        case list() | tuple():
            return [plain(item, depth + 1) for item in value]
        case bytes():
            return base64.b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value)


def as_text(value: Any) -> str:
    if (value := plain(value)) is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def cell(cells: Cells, name: str) -> Any:
    """To be copied. None if it is absent or damaged."""
    try:
        return cells.get(name)
    except RequestError:
        return None
