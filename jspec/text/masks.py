"""Computes a grammar's masks on worker threads, and keeps account of what they cost.

llguidance cannot be interrupted, and one mask can take it seconds. It releases the GIL meanwhile.
Costs are a thread's CPU time, so a busy machine makes no grammar look costly.
"""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from jaxtyping import UInt32

Mask = UInt32[np.ndarray, " words"]
Path = tuple[int, ...]
Matcher = Any  # An `llguidance.LLMatcher`.

# In seconds. A usual mask takes well under a millisecond.
QUICK = 0.005
PATIENCE = 0.05
_EARNED_PER_MASK, _MOST_SAVED = 0.02, 0.5

# Threads start only when needed. A quick grammar never queues, and the costly ones share one core.
_quick_lane = ThreadPoolExecutor(1024, "jspec-masks")
_slow_lane = ThreadPoolExecutor(1, "jspec-costly-masks")


class Budget:
    """The time that the samples of one request may spend on masks."""

    def __init__(self) -> None:
        self._left, self._lock = _MOST_SAVED, threading.Lock()

    @property
    def is_spent(self) -> bool:
        return self._left < 0

    def charge(self, seconds: float) -> None:
        with self._lock:
            if not self.is_spent:
                self._left = min(self._left + _EARNED_PER_MASK - seconds, _MOST_SAVED)


class Scout:
    """Owns a matcher, on which it runs one task at a time."""

    def __init__(self, matcher: Matcher, words: int, budget: Budget) -> None:
        self._matcher, self._words, self._budget = matcher, words, budget
        self._task: Future[Any] | None = None
        self.behind: list[int] = []
        """Tokens of the sequence that its matcher has yet to take."""
        self.is_costly = False
        self.error = ""
        """Why the last call of `next_mask` gave none."""

    @property
    def is_usable(self) -> bool:
        """False once drafts have led it into an error, or while it is stuck on them."""
        return self._task is None or (self._task.done() and not self._matcher.is_error())

    def next_mask(self) -> Future[Mask | None]:
        tokens, self.behind = self.behind, []
        self._task = (_slow_lane if self.is_costly else _quick_lane).submit(self._next_mask, tokens)
        return self._task

    def look_ahead(self, paths: list[Path], first: Mask) -> list[Mask | None]:
        """The masks after as many `paths` as are affordable, or None for one that is forbidden.

        `first` precedes them. Each is an earlier one, or nothing, and one more token.
        """
        if self.is_costly:
            return []
        found: list[Mask | None] = []
        self._task = _quick_lane.submit(self._look_ahead, paths, first, found)
        self.is_costly |= bool(wait([self._task], PATIENCE).not_done)
        return found[:]

    def _next_mask(self, tokens: list[int]) -> Mask | None:
        began = time.thread_time()
        mask = None if self._budget.is_spent else self._mask_after(tokens)
        self.is_costly = time.thread_time() - began > QUICK
        if self._budget.is_spent:
            self.error = "it takes too long to tell which tokens it allows"
        else:
            self.error = self._matcher.get_error()
        return None if self.error else mask

    def _look_ahead(self, paths: list[Path], first: Mask, found: list[Mask | None]) -> None:
        deadline, masks = time.thread_time() + QUICK, dict[Path, Mask]({(): first})
        taken: Path = ()
        for path in paths:
            if time.thread_time() > deadline:
                break
            if path[:-1] in masks and allows(masks[path[:-1]], path[-1]):
                kept = len(taken) if path[:-1] == taken else 0
                self._roll_back(len(taken) - kept)
                masks[path], taken = self._mask_after([*path[kept:]]), path
                if self._matcher.is_error():
                    return
            found.append(masks.get(path))
        self._roll_back(len(taken))

    def _roll_back(self, tokens: int) -> None:
        if tokens:
            self._matcher.rollback(tokens)

    def _mask_after(self, tokens: list[int]) -> Mask:
        began = time.thread_time()
        if tokens:
            self._matcher.consume_tokens(tokens)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, self._words)
        self._budget.charge(time.thread_time() - began)
        return mask


def allows(mask: Mask, token: int) -> bool:
    return 0 <= token < 32 * len(mask) and bool(mask[token // 32] >> token % 32 & 1)
