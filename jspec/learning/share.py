"""Keeps learning within its share of the time: bursts earn it, and learning spends it."""

import contextlib
import time
from collections.abc import Iterator


class TimeShare:
    """A step begins once it is paid for, if it takes as long as the last. Any more is owed."""

    def __init__(self, share: float) -> None:
        self._rate = share / (1 - share)
        self.clock = time.perf_counter
        self.served = self.spent = 0.0
        self._balance = self._step = 0.0

    @property
    def covers_a_step(self) -> bool:
        return self._balance > self._step

    @property
    def taken(self) -> float:
        return self.spent and self.spent / (self.spent + self.served)

    def earn(self, seconds: float) -> None:
        """Little can be saved up, since requests would wait while it was spent."""
        earned = self._rate * seconds
        self._balance = min(self._balance, self._step + earned) + earned
        self.served += seconds

    @contextlib.contextmanager
    def spending(self, *, on_a_step: bool = False) -> Iterator[None]:
        began = self.clock()
        try:
            yield
        finally:
            seconds = self.clock() - began
            self._balance, self.spent = self._balance - seconds, self.spent + seconds
            self._step = seconds if on_a_step else self._step
