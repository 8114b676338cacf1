"""Finds the fastest of a problem's likeliest candidates, before a deadline."""

import os
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from jspec.pallas_kernels.backend import Device
from jspec.pallas_kernels.tuning.problem import XLA, Problem, name_of
from jspec.pallas_kernels.tuning.trial import Clock, Trial

PROVEN_KINDS = frozenset({"xla", "triton"})
"""Those that have run on a real device. Another might take the whole process down with it."""
_MARGIN = 0.02  # A smaller gain may be noise, and would have every program compiled again.
_LIKELIEST = 4


@dataclass
class Result:
    """What became of each candidate, by name, in the order of trying."""

    seconds: dict[str, float] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    """With the reason."""
    kinds: list[str] = field(default_factory=list)
    """Of those that gave right results."""

    @property
    def winner(self) -> str | None:
        """The first that is about as fast as any."""
        best = min(self.seconds.values(), default=0)
        return next((name for name, s in self.seconds.items() if s <= best * (1 + _MARGIN)), None)

    def keep(self, problem: Problem[Any], candidate: Any, seconds: float) -> None:
        self.seconds[name_of(candidate)] = seconds
        self.kinds = sorted({*self.kinds, problem.kind(candidate)})

    def drop(self, name: str, error: BaseException) -> None:
        self.dropped[name] = (str(error).strip() or type(error).__name__).splitlines()[0][:200]


class QuickSearch:
    """It tries only these `kinds` of kernel, and holds at most `memory` bytes on the device."""

    def __init__(
        self,
        device: Device,
        memory: int,
        kinds: Collection[str],
        deadline: float,
        clock: Clock = time.perf_counter,
    ) -> None:
        self._device, self._memory, self._kinds = device, memory, kinds
        self.deadline, self._clock = deadline, clock

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - self._clock(), 0)

    def run(self, problem: Problem[Any]) -> Result | None:
        """None if there was no choice to make, or no time or memory to try two candidates."""
        offered = problem.candidates()
        allowed = [c for c in offered if problem.kind(c) in self._kinds]
        tried = [c for i, c in enumerate(allowed) if i < _LIKELIEST or c is XLA]
        if len(tried) < 2 or tried[0] != offered[0] or not self.seconds_left:
            return None
        trial, result = Trial(problem, self._device, self._memory), Result()
        pool = ThreadPoolExecutor(os.cpu_count(), "jspec-tune")
        try:
            prepared = pool.submit(trial.compile_inputs)
            programs = [pool.submit(trial.compile, candidate) for candidate in tried]
            # XLA runs its own trials while it compiles, so nothing is timed until all have ended.
            compiling: list[Future[Any]] = [prepared, *programs]
            if wait(compiling, self.seconds_left).not_done or prepared.exception():
                return None
            trial.make_inputs(*prepared.result())
            for candidate, program in zip(tried, programs, strict=True):
                if not self.seconds_left:
                    break
                try:
                    result.keep(problem, candidate, trial.time(program.result(), self._clock))
                except Exception as error:
                    result.drop(name_of(candidate), error)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            trial.free()
        return result if len(result.seconds) + len(result.dropped) > 1 else None
