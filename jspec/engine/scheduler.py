"""Who runs next: first come, first served, within the slots and pages there are."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from jspec.engine.pages import GONE, PagePool
from jspec.engine.sequence import Sequence
from jspec.layers import CacheLayout


class Piece(NamedTuple):
    """Consecutive tokens of one sequence, to be prefilled in one row."""

    sequence: Sequence
    start: int
    size: int


class Scheduler:
    """Layers with a `window` draw on a second pool, and hold only the pages that they can see.

    That pool has room for every slot's window and one pass of prefill, so it never preempts.
    """

    def __init__(
        self,
        layout: CacheLayout,
        max_prefill_tokens: int,
        num_drafts: int,
        window: int = 0,
        predicted_drafts: int = 0,
        piece_width: int = 32,
    ) -> None:
        self.pool = PagePool(layout.num_pages, layout.page_size)
        self.window_pool = PagePool(layout.window_pages, layout.page_size)
        self.window = window
        self.num_slots = layout.num_slots
        self.piece_width = min(piece_width, max_prefill_tokens)
        self.num_drafts, self.predicted_drafts = num_drafts, max(predicted_drafts, num_drafts)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.free_slots = list(reversed(range(layout.num_slots)))
        self.preemptions = 0

    def can_admit(self) -> bool:
        """A page is left for each running sequence, or they would thrash."""
        if not (self.waiting and self.free_slots):
            return False
        needed = self.pool.shortfall([], self._reach(self.waiting[0], 1))
        return self.waiting[0].finished or needed + len(self.running) <= len(self.pool.free)

    def admit(self) -> list[Sequence]:
        """Start waiting sequences."""
        admitted = []
        while self.can_admit():
            if not (sequence := self.waiting.popleft()).finished:
                self.pool.resize(sequence.pages, len(sequence.tokens))
                sequence.slot = self.free_slots.pop()
                self.running.append(sequence)
                admitted.append(sequence)
        return admitted

    def count_pieces(self) -> int:
        """How many are still to be prefilled."""
        lacking = (len(sequence.tokens) - 1 - sequence.cached for sequence in self.running)
        return sum(math.ceil(tokens / self.piece_width) for tokens in lacking)

    def missed_pieces(self) -> list[Piece]:
        """What a lagging drafter must see before it drafts. It runs the newest two itself."""
        lagging = (s for s in self.running if s.observed < s.cached - 1 and s.params.speculate)
        return [piece for s in lagging if s.prefilled for piece in self._cut(s, s.observed)]

    def next_pieces(self, most: int) -> list[Piece]:
        """The next pass of prefill."""
        everything = (piece for s in self.running for piece in self._cut(s, s.cached))
        pieces = list(itertools.islice(everything, most))
        for sequence, start, size in pieces:
            self._slide(sequence, start + size)
        return pieces

    def reserve_burst(self, rounds: int) -> tuple[list[Sequence], int]:
        """Reserve pages for the worst case: shorten the burst, and then preempt, until they fit."""
        for sequence in self.running:
            self._slide(sequence, sequence.cached)
        while True:
            rows = [sequence for sequence in self.running if sequence.prefilled]
            if self._has_room(rows, rounds):
                break
            if rounds > 1:
                rounds //= 2
            else:
                self.preempt()
        self._reserve(rows, rounds)
        return rows, rounds

    def reserve_ahead(self, rounds: int) -> bool:
        """For a burst behind one in flight, which must not preempt. False if there is no room."""
        if has_room := self._has_room(self.running, rounds):
            self._reserve(self.running, rounds)
        return has_room

    def preempt(self) -> None:
        """Send the youngest running sequence back to the queue, to be prefilled again."""
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def sweep(self) -> None:
        """Take back the slots of finished sequences, and every page that holds nothing."""
        running = []
        for sequence in self.running:
            if sequence.finished:
                self._release(sequence)
            else:
                self.pool.resize(sequence.pages, self._reach(sequence, 0))
                self._slide(sequence, min(sequence.cached + sequence.ahead, sequence.max_length))
                running.append(sequence)
        self.running = running
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()

    def check(self) -> None:
        """Assert that each page and slot is either free or held by one running sequence."""
        held = [page for sequence in self.running for page in sequence.pages]
        assert sorted(held + self.pool.free) == list(range(self.pool.num_pages))
        held = [page for s in self.running for page in s.window_pages if page != GONE]
        assert sorted(held + self.window_pool.free) == list(range(self.window_pool.num_pages))
        slots = [sequence.slot for sequence in self.running] + self.free_slots
        assert len(slots) == self.num_slots and set(slots) == set(range(self.num_slots))
        assert not any(s.pages or s.cached or s.slot is not None for s in self.waiting)
        assert not any(self.pool.shortfall(s.pages, s.cached) for s in self.running)

    def _cut(self, sequence: Sequence, start: int) -> Iterator[Piece]:
        """From `start`, to just short of the last token."""
        end = len(sequence.tokens) - 1
        for at in range(start, end, self.piece_width):
            yield Piece(sequence, at, min(self.piece_width, end - at))

    def _reserve(self, rows: list[Sequence], rounds: int) -> None:
        for sequence in rows:
            self.pool.resize(sequence.pages, self._reach(sequence, rounds))
            self._slide(sequence, self._reach(sequence, rounds))

    def _has_room(self, rows: list[Sequence], rounds: int) -> bool:
        pools = [(self.pool, [s.pages for s in rows])]
        if self.window:
            pools.append((self.window_pool, [s.window_pages for s in rows]))
        reaches = [self._reach(sequence, rounds) for sequence in rows]
        return all(
            sum(map(pool.shortfall, held, reaches)) <= len(pool.free) for pool, held in pools
        )

    def _slide(self, sequence: Sequence, end: int) -> None:
        """Hold window pages up to `end`, from the oldest position that can still be attended to.

        That is counted from the last cached token, which a draft model runs again.
        """
        if self.window:
            self.window_pool.trim(sequence.window_pages, sequence.cached - self.window)
            self.window_pool.resize(sequence.window_pages, end)

    def _reach(self, sequence: Sequence, rounds: int) -> int:
        """The longest that a sequence can be after those in flight, and `rounds` more rounds."""
        drafts = self.predicted_drafts if sequence.prediction else self.num_drafts
        growth = sequence.ahead + rounds * (drafts + 1)
        return min(len(sequence.tokens) + growth, sequence.max_length)

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.pool.resize(sequence.pages, 0)
        self.window_pool.resize(sequence.window_pages, 0)
        self.free_slots.append(sequence.slot)
        sequence.slot = None
        sequence.cached = sequence.observed = sequence.ahead = 0
