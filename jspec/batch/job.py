"""Feeds rows to the engine, and writes each result as it finishes."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jspec.api.sampling_params import SamplingParams
from jspec.batch.layouts import Layout, Task
from jspec.batch.output import Output
from jspec.data.rows import Row
from jspec.engine.engine import Engine
from jspec.engine.request import Request, make_requests
from jspec.engine.request_queue import RequestQueue
from jspec.protocol.responses import Json
from jspec.text.prompts import Prompt
from jspec.utils.console import progress
from jspec.utils.errors import RequestError, SetupError

_MOST_UNWRITTEN = 256
_REHEARSED = 1000


class Ledger:
    """Which rows are still to do. It is indexed by their numbers."""

    def __init__(self, rows: int, shard: int, shards: int) -> None:
        self.wanted = np.zeros(rows + 1, bool)
        self.wanted[1 + shard :: shards] = True
        self.total = self.left = int(self.wanted.sum())
        self.failed = 0

    def wants(self, number: int) -> bool:
        return 0 < number < len(self.wanted) and bool(self.wanted[number])

    def enter(self, number: int, failed: bool) -> None:
        if self.wants(number):
            self.wanted[number] = False
            self.left, self.failed = self.left - 1, self.failed + failed


class BatchJob:
    def __init__(
        self, engine: Engine, layout: Layout, ledger: Ledger, output: Output, repeats: np.ndarray
    ) -> None:
        self._layout, self._ledger, self._output, self._repeats = layout, ledger, output, repeats
        self._engine = engine
        self._feed, self._tasks = RequestQueue(engine), dict[Request, Task]()
        self._results: list[tuple[Row, Json]] = []
        # Enough that a slot never waits for the input.
        self._most = 2 * sum(scheduler.num_slots for scheduler in engine.schedulers)

    @property
    def generated(self) -> int:
        return self._feed.generated

    def rehearse(self, rows: Iterable[Row]) -> None:
        """Refuse a job that would only write errors, or whose engine cannot make a token."""
        problem = None
        for row in itertools.islice((r for r in rows if self._ledger.wants(r.number)), _REHEARSED):
            try:
                self._read(row)
            except Exception as error:
                problem = problem or f"Line {row.line}: {_cause(error)}"
            else:
                return self._try_engine()
        raise SetupError(f"None of the first rows can run, so nothing is overwritten. {problem}")

    def run(self, rows: Iterator[Row]) -> int | None:
        """Returns the signal that ended it early, if one did."""
        ledger = self._ledger
        rows, more = (row for row in rows if ledger.wants(row.number)), True
        sizes: dict[str, Any] = {"total": ledger.total, "initial": ledger.total - ledger.left}
        with (
            _signals() as caught,
            progress("Generating", unit=" rows", smoothing=0, **sizes) as bar,
        ):
            while (more or self._feed) and not caught:
                more = self._fill(rows)
                if self._feed:
                    self._step()
                self._output.write([result for _, result in self._results])
                for row, result in self._results:
                    ledger.enter(row.number, result.get("error") is not None)
                bar.set_postfix_str(f"{self.generated} tokens, {ledger.failed} errors", False)
                bar.update(len(self._results))
                self._results.clear()
        return caught[0] if caught and ledger.left else None

    def _fill(self, rows: Iterator[Row]) -> bool:
        """False at the end of the input."""
        while len(self._feed) < self._most and len(self._results) < _MOST_UNWRITTEN:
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
            self._feed.add(task.requests)

    def _step(self) -> None:
        try:
            self._advance()
        except Exception:
            self._isolate()

    def _advance(self) -> None:
        for request in self._feed.step(show_progress=True):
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
                while self._feed:
                    self._advance()
            except Exception as error:
                self._cancel()
                self._try_engine()
                self._fail(row, _cause(error))

    def _cancel(self) -> list[Row]:
        rows = {task.row.number: task.row for task in self._tasks.values()}
        self._feed.cancel()
        self._tasks.clear()
        generated, self._feed = self.generated, RequestQueue(self._engine)
        self._feed.generated = generated
        return list(rows.values())

    def _try_engine(self) -> None:
        plan, queue = self._engine.plan, RequestQueue(self._engine)
        params = SamplingParams(max_tokens=1, temperature=0)
        queue.add(make_requests([Prompt(None, [0])], params, plan, plan.config.entropy()))
        while queue:
            queue.step(show_progress=True)

    def _fail(self, row: Row, message: str) -> None:
        self._results.append((row, self._layout.error(row, message)))


def _cause(error: Exception) -> str:
    if isinstance(error, RequestError):
        return str(error)
    return f"It could not be answered ({type(error).__name__}: {str(error)[:300]})."


@contextlib.contextmanager
def _signals() -> Iterator[list[int]]:
    """Note SIGTERM and Ctrl-C, so that the step under way is written. A second one acts at once."""
    caught, previous = list[int](), dict[int, Any]()

    def note(number: int, _: object) -> None:
        caught.append(number)
        signal.signal(number, previous[number])

    if threading.current_thread() is threading.main_thread():
        previous |= {
            number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)
        }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
