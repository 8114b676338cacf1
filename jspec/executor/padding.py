"""Values by sequence, as arrays of a fixed number of rows."""

from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Padding:
    rows: int

    def column(self, values: Iterable[Any], padding: Any) -> Any:
        return self.table(([value] for value in values), 1, padding)[:, 0]

    def table(self, rows: Iterable[Collection[Any]], width: int, padding: Any) -> Any:
        """Its dtype is the 32-bit kind of `padding`."""
        dtype = {int: np.int32, float: np.float32}.get(type(padding), type(padding))
        table = np.full((self.rows, width), padding, dtype)
        for index, row in enumerate(rows):
            table[index, : len(row)] = row if isinstance(row, array) else list(row)
        return table
