"""A job's results: recalled from earlier runs, added to, and at last put in order."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from jspec.batch.answers import AnswerColumns
from jspec.batch.ledger import Ledger
from jspec.batch.output import Kept, Output
from jspec.batch.record import AFRESH, Record, has_keys
from jspec.batch.survey import Survey
from jspec.batch.tables import open_writer
from jspec.data.cells import plain
from jspec.data.rows import FIELDS, Row, name_unread
from jspec.data.source import Source
from jspec.protocol.responses import Json
from jspec.utils.console import progress
from jspec.utils.errors import SetupError


class Book:
    """`output` is open. `settings` are the command's flags, or the job's record."""

    def __init__(
        self, source: Source, found: Survey, output: Output, settings: Mapping[str, Any]
    ) -> None:
        self._source, self._output = source, output
        self.ledger = Ledger(found, *settings["shard"])
        self._recalled: IO[bytes] | None = None
        self._table = None
        if output.format != "jsonl":
            if found.is_openai:
                raise SetupError("An OpenAI batch file is answered in kind. Name a .jsonl output.")
            added = AnswerColumns(settings, found.fields, found.columns)
            self._table = open_writer(output.format, found, added)
        elif stray := [name for name in ("json_columns", "column_prefix") if name in settings]:
            flag = stray[0].replace("_", "-")
            raise SetupError(f"--{flag} is for a table. End --output in .csv or .parquet.")
        self._copies_cells = self._table is None and bool(source.options.named)
        name_unread(found.unread, FIELDS, copied=self._copies_cells or self._table is not None)

    def recall(self, before: Record, *, retry_errors: bool, redo_changed: bool) -> None:
        name, ledger, kept = self._output.name, self.ledger, self._kept
        self._recalled = kept.read()
        by_number = not has_keys(before)
        ledger.read(kept.answers, self._recalled, by_number=by_number, errors=not retry_errors)
        if ledger.orphans and not redo_changed:
            limit = "raise --limit, or " * (self._source.options.limit is not None)
            raise SetupError(
                f"{name} answers another input: {ledger.orphans:,} of its rows are changed or "
                f"gone, such as row {ledger.first_orphan:,}. To go on, {limit}add --redo-changed, "
                f"which discards only their answers. Or else: {AFRESH}"
            )

    def begin(self, record: Record) -> None:
        """Call it once the job can run. Until then, nothing is discarded."""
        if self._recalled is not None and not self.ledger.is_tidy:
            self._rewrite(self._recalled, complete=False)
        self._output.begin(record)

    def write(self, results: list[tuple[Row, Json]]) -> None:
        self._output.write([self._line(*pair) for pair in results])
        for row, result in results:
            self.ledger.enter(row.number, result)

    def end(self) -> None:
        self._output.save()
        if isinstance(self._output, Kept) and not self.ledger.left:
            self.ledger.read(self._output.answers, file := self._output.read())
            self.publish(file)

    def publish(self, file: IO[bytes]) -> None:
        """From the results that the ledger has read in `file`."""
        if self._table is not None:
            with self._kept.table() as target, self._in_order(file, "Writing") as results:
                self._table(target, results)
        self._rewrite(file, complete=True)

    @property
    def _kept(self) -> Kept:
        assert isinstance(self._output, Kept)
        return self._output

    def _rewrite(self, file: IO[bytes], *, complete: bool) -> None:
        with self._in_order(file, "Sorting") as results:
            self._kept.replace((self._line(*pair) for pair in results), complete=complete)

    @contextlib.contextmanager
    def _in_order(self, file: IO[bytes], title: str) -> Iterator[Iterable[tuple[Row, Json]]]:
        with contextlib.closing(self._source.rows()) as rows:
            results, total = self.ledger.results(rows, file), self.ledger.total - self.ledger.left
            yield progress(title, iterable=results, total=total, unit=" rows")

    def _line(self, row: Row, result: Json) -> Json:
        line = {key: value for key, value in result.items() if key != "columns"}
        copied = {"columns": plain(row.cells)} if self._copies_cells else {}
        return self.ledger.label(row, line) | copied
