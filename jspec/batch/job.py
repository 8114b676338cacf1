"""Feeds rows to the engine, and gives each result as it finishes."""

import itertools
from collections.abc import Generator, Iterable, Iterator

import numpy as np

from jspec.api.sampling_params import SamplingParams
from jspec.batch.layouts import Layout, Task
from jspec.data.rows import Row
from jspec.engine.engine import Engine
from jspec.engine.request import Request, make_requests
from jspec.engine.request_queue import RequestQueue
from jspec.protocol.responses import Json
from jspec.text.prompts import Prompt
from jspec.utils.errors import RequestError, SetupError

_MOST_UNWRITTEN = 256
_REHEARSED = 1000


class BatchJob:
    """`repeats` says of each row whether an earlier one has its id."""

    def __init__(
        self, engine: Engine, layout: Layout, repeats: np.ndarray, *, show_progress: bool = True
    ) -> None:
        self._show_progress = show_progress
        self._layout, self._repeats = layout, repeats
        self._engine = engine
        self._queue, self._tasks = RequestQueue(engine), dict[Request, Task]()
        self._results: list[tuple[Row, Json]] = []
        # Enough that a slot never waits for the input.
        self._most = 2 * sum(scheduler.num_slots for scheduler in engine.schedulers)

    @property
    def generated(self) -> int:
        return self._queue.generated

    def rehearse(self, rows: Iterable[Row]) -> None:
        """Refuse a job that would only write errors, or whose engine cannot make a token."""
        problem = None
        for row in itertools.islice(rows, _REHEARSED):
            try:
                self._read(row)
            except Exception as error:
                problem = problem or f"Line {row.line}: {_cause(error)}"
            else:
                return self._try_engine()
        raise SetupError(f"None of the first rows can run, so nothing is overwritten. {problem}")

    def run(self, rows: Iterator[Row]) -> Generator[list[tuple[Row, Json]], None, None]:
        """Yields after every step, with or without results. Leaving early cancels the rest."""
        more = True
        try:
            while more or self._queue:
                more = self._fill(rows)
                if self._queue:
                    self._step()
                results, self._results = self._results, []
                yield results
        finally:
            self._queue.cancel()

    def _fill(self, rows: Iterator[Row]) -> bool:
        """False at the end of the input."""
        while len(self._queue) < self._most and len(self._results) < _MOST_UNWRITTEN:
            if (row := next(rows, None)) is None:
                return False
            self._add(row)
        return True

    def _read(self, row: Row) -> Task:
        if isinstance(row.content, RequestError):
            raise row.content
        if self._repeats[row.number - 1]:
            raise RequestError("An earlier row has this id. Give each its own.")
        return self._layout.read(row, row.content)

    def _add(self, row: Row) -> None:
        try:
            task = self._read(row)
        except Exception as error:
            self._fail(row, _cause(error))
        else:
            self._tasks |= dict.fromkeys(task.requests, task)
            self._queue.add(task.requests)

    def _step(self) -> None:
        try:
            self._advance()
        except Exception:
            self._isolate()

    def _advance(self) -> None:
        for request in self._queue.step(show_progress=self._show_progress):
            task = self._tasks.get(request)
            if task is not None and all(each.finished for each in task.requests):
                for each in task.requests:
                    del self._tasks[each]
                self._finish(task)

    def _finish(self, task: Task) -> None:
        try:
            results = list(filter(None, (each.report(each.sequences) for each in task.requests)))
            if failure := next((result.error for result in results if result.error), None):
                raise RequestError(failure)
            self._results.append((task.row, task.answer(results)))
        except Exception as error:
            self._fail(task.row, _cause(error))

    def _isolate(self) -> None:
        """A step has raised. Run each open row alone, and blame one only if the engine works."""
        rows = self._cancel()
        self._try_engine()
        for row in rows:
            self._add(row)
            try:
                while self._queue:
                    self._advance()
            except Exception as error:
                self._cancel()
                self._try_engine()
                self._fail(row, _cause(error))

    def _cancel(self) -> list[Row]:
        rows = {task.row.number: task.row for task in self._tasks.values()}
        self._queue.cancel()
        self._tasks.clear()
        generated, self._queue = self.generated, RequestQueue(self._engine)
        self._queue.generated = generated
        return list(rows.values())

    def _try_engine(self) -> None:
        plan, queue = self._engine.plan, RequestQueue(self._engine)
        params = SamplingParams(max_tokens=1, temperature=0)
        queue.add(make_requests([Prompt(None, [0])], params, plan, plan.config.entropy()))
        while queue:
            queue.step(show_progress=self._show_progress)

    def _fail(self, row: Row, message: str) -> None:
        self._results.append((row, self._layout.error(message)))


def _cause(error: Exception) -> str:
    if isinstance(error, RequestError):
        return str(error)
    return f"It could not be answered ({type(error).__name__}: {str(error)[:300]})."
