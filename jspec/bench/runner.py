"""Runs the workloads: each contender in its own process, and one at work at a time."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from jspec.bench.agreement import check_agreement
from jspec.bench.backend import Job, Run, Withdrawn
from jspec.bench.backends import PLAIN, Entry
from jspec.bench.worker import Worker
from jspec.bench.workloads import Workload
from jspec.utils.console import notice, progress


@dataclass
class Result:
    """One contender's, on one workload."""

    runs: list[Run] = field(default_factory=list)
    memory: dict[str, int] = field(default_factory=dict)
    identical_outputs: int | None = None
    """None if they were not checked."""

    @property
    def outputs(self) -> list[list[int]]:
        return [output for run in self.runs for output in run.outputs]


class Race:
    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries
        self._workers: dict[str, Worker] = {}
        self._stack = contextlib.ExitStack()
        self._next_logprobs = functools.cache(
            lambda tokens: self._workers[PLAIN].call("next_logprobs", list(tokens))
        )
        self.notes: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._stack.close()

    def warm_up(self, workloads: list[Workload]) -> None:
        for entry in progress("Warming up", iterable=self._entries):
            if not (jobs := [job for w in workloads if entry.takes(w) for job in w.jobs]):
                self._note(f"{entry.name} is left out: it takes none of these workloads.")
                continue
            for file, write in entry.files.items():
                if not file.exists():
                    write()
            worker = self._workers[entry.name] = self._stack.enter_context(Worker())
            with self._unless_withdrawn(entry.name):
                worker.create(entry.make)
                for note in worker.call("notes"):
                    self._note(note)
                worker.call("warm_up", jobs)

    def time(self, workload: Workload) -> dict[str, Result]:
        """All take each job in turn, so that a slow spell of the machine is shared."""
        results = {entry.name: Result() for entry in self._entries if entry.takes(workload)}
        turns = [(job, name) for job in workload.jobs for name in results]
        for job, name in progress(f"Timing: {workload.title}", iterable=turns):
            if worker := self._workers.get(name):
                with self._unless_withdrawn(name):
                    results[name].runs.append(worker.call("run", job))
                    results[name].memory = worker.call("memory")
        return {name: result for name, result in results.items() if name in self._workers}

    def check(self, workload: Workload, results: dict[str, Result], dtype: np.dtype) -> None:
        """Count the outputs that equal plain's. Raises `Disagreement` unless the rest are ties."""

        def judge(tokens: list[int]) -> dict[int, float]:
            return self._next_logprobs(tuple(tokens))

        for name, result in results.items():
            each = zip(workload.requests, results[PLAIN].outputs, result.outputs, strict=True)
            result.identical_outputs = sum(
                check_agreement(name, request.prompt, expected, actual, dtype, judge)
                for request, expected, actual in each
            )

    def trace(self, job: Job, folder: Path) -> dict[str, dict[str, Any]]:
        """Run `job` again on each of jspec's contenders, under the profiler."""
        traces = {}
        for entry in progress("Tracing", iterable=[e for e in self._entries if e.ours]):
            own = folder / re.sub(r"\W+", "-", entry.name)
            idle = self._workers[entry.name].call("trace", job._replace(streamed=False), own)
            traces[entry.name] = {"folder": str(own), "idle_share": idle}
        return traces

    @contextlib.contextmanager
    def _unless_withdrawn(self, name: str) -> Iterator[None]:
        try:
            yield
        except Withdrawn as reason:
            del self._workers[name]
            self._note(f"WARNING: {name} was stopped, because {reason}")

    def _note(self, note: str) -> None:
        """For the report. Warnings are also said at once, before a long run is spent."""
        if note.startswith("WARNING"):
            notice(note)
        if note not in self.notes:
            self.notes.append(note)
