"""The host's copy of suffix drafting's corpus, which outlives the state on the device."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from jspec.drafters.ngram_search import NOTHING
from jspec.drafters.suffix import CorpusUpdate

_UPDATE_TOKENS = 4096


def blank_update() -> CorpusUpdate:
    """Only its shapes matter."""
    arrays: Any = *np.zeros((2, _UPDATE_TOKENS), np.int32), np.int32(0), np.int32(0)
    return CorpusUpdate(*arrays)


class HostCorpus:
    """The newest responses that fit. Positions count all that was ever added, and never wrap."""

    def __init__(self, capacity: int, max_responses: int) -> None:
        self._ring = np.zeros(capacity, np.int32)
        self._max_responses = max_responses
        self._starts: deque[int] = deque()
        self._end = self._sent = 0

    def add(self, response: list[int]) -> None:
        """One that is longer than the whole corpus is cut."""
        capacity = len(self._ring)
        entries = [*response[: capacity - 1], NOTHING]
        self._ring[(self._end + np.arange(len(entries))) % capacity] = entries
        self._starts.append(self._end)
        self._end += len(entries)
        while len(self._starts) > self._max_responses or self._end - self._starts[0] > capacity:
            self._starts.popleft()

    def resend(self) -> None:
        """The device has lost its copy."""
        self._sent = 0

    def updates(self) -> Iterator[CorpusUpdate]:
        """What the device lacks, in pieces of one shape. Its copy is whole after the last."""
        capacity, start = len(self._ring), self._starts[0] if self._starts else 0
        extent: Any = np.int32(start % capacity), np.int32(self._end - start)
        for first in range(max(self._sent, start), self._end, _UPDATE_TOKENS):
            positions = first + np.arange(_UPDATE_TOKENS)
            places = np.where(positions < self._end, positions % capacity, capacity)
            arrays: Any = places.astype(np.int32), self._ring[positions % capacity]
            yield CorpusUpdate(*arrays, *extent)
        self._sent = self._end
