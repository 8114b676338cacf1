"""Which of the input's rows have a result. A result finds its row by what the row asks."""

import json
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from jspec.batch.survey import Survey
from jspec.data.rows import Row
from jspec.protocol.responses import Json
from jspec.utils.errors import RequestError, SetupError

_OPENAI_ID = "batch_req_"


class Ledger:
    def __init__(self, found: Survey, shard: int = 0, shards: int = 1) -> None:
        self._found, self._order = found, found.keys.argsort()
        self._own = np.zeros(len(found.keys), bool)
        self._own[shard::shards] = True
        self._done, self._failed = np.zeros_like(self._own), np.zeros_like(self._own)
        self._offsets = np.zeros(len(found.keys), np.int64)
        self.total = self.left = int(self._own.sum())
        self.failed = 0
        self.orphans, self.first_orphan = 0, 0
        """Answers to rows that the input no longer has, and the number that the first had."""
        self.is_tidy = True
        """Whether every line that was read is a row's one result, and names that row rightly."""

    def wants(self, row: Row) -> bool:
        return bool(self._own[row.number - 1] and not self._done[row.number - 1])

    def enter(self, number: int, result: Json) -> None:
        index, failed = number - 1, result.get("error") is not None
        self.left -= not self._done[index]
        self.failed += failed - bool(self._failed[index])
        self._done[index], self._failed[index] = True, failed

    def read(
        self, name: str, file: IO[bytes], *, by_number: bool = False, errors: bool = True
    ) -> None:
        """Results before version 3 of the format have no key, and go `by_number`."""
        self._done[:] = self._failed[:] = False
        self.left, self.failed, self.orphans, end = self.total, 0, 0, file.seek(0)
        for count, line in enumerate(file, 1):
            offset, end = end, end + len(line)
            if not line.strip():
                continue
            try:
                result = json.loads(line)
                was = int(result["row"] if "row" in result else result["id"][len(_OPENAI_ID) :])
                has_key = "row_key" in result or not by_number
                number = self._find(int(result["row_key"], 16)) if has_key else was
            except (KeyError, OverflowError, TypeError, ValueError) as error:
                raise SetupError(
                    f"Line {count} of {name} is no result. Delete that line."
                ) from error
            failed, index = result.get("error") is not None, number - 1
            is_own = 0 <= index < len(self._own) and self._own[index]
            is_kept = is_own and (errors or not failed)
            self.is_tidy &= bool(is_kept and has_key and was == number and not self._done[index])
            if is_kept and (self._failed[index] or not self._done[index]):
                self.enter(number, result)
                self._offsets[index] = offset
            elif not is_own and not failed:
                self.orphans, self.first_orphan = self.orphans + 1, self.first_orphan or was

    def results(self, rows: Iterable[Row], file: IO[bytes]) -> Iterator[tuple[Row, Json]]:
        """In the order of the rows, from the file that was last read."""
        for row in rows:
            if self._done[row.number - 1]:
                file.seek(self._offsets[row.number - 1])
                yield row, json.loads(file.readline())

    def label(self, row: Row, result: Json) -> Json:
        """With what says which row it answers, which changes if the row has moved."""
        # Among ids, the number of a row that cannot be read might be taken for another's.
        name = None if self._found.has_ids and isinstance(row.content, RequestError) else row.id
        where = {"line": row.line} | ({"file": row.file} if row.file else {})
        head: Json = {"id": name, "row": row.number}
        if self._found.is_openai:
            head = {"id": f"{_OPENAI_ID}{row.number}", "custom_id": name}
            result = result | {"error": result["error"] and result["error"] | where}
        elif "error" in result:
            head |= where
        return head | result | head | {"row_key": f"{self._found.keys[row.number - 1]:016x}"}

    def _find(self, key: int) -> int:
        """The number of its row, or 0."""
        keys = self._found.keys
        place = min(int(keys.searchsorted(np.uint64(key), sorter=self._order)), len(keys) - 1)
        return int(self._order[place]) + 1 if keys[self._order[place]] == key else 0
