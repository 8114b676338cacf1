"""Who runs next: first come, first served, within the slots and pages there are."""

from collections import deque
from typing import NamedTuple

from jspec.engine.pages import PagePool
from jspec.engine.sequence import Sequence
from jspec.layers import CacheLayout

_PIECE_WIDTH = 32


class Piece(NamedTuple):
    """Consecutive tokens of one sequence, to be prefilled in one row."""

    sequence: Sequence
    start: int
    size: int


class Scheduler:
    def __init__(self, layout: CacheLayout, max_prefill_tokens: int, num_drafts: int) -> None:
        self.pool = PagePool(layout.num_pages, layout.page_size)
        self.num_slots = layout.num_slots
        self.piece_width = min(_PIECE_WIDTH, max_prefill_tokens)
        self.max_pieces = max_prefill_tokens // self.piece_width
        self.round_width = num_drafts + 1
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.free_slots = list(reversed(range(layout.num_slots)))
        self.preemptions = 0

    def admit(self) -> list[Sequence]:
        """Start waiting sequences. A page is left for each running one, or they would thrash."""
        admitted = []
        while self.waiting and self.free_slots:
            sequence = self.waiting[0]
            if not sequence.finished:
                needed = self.pool.shortfall([], self._reach(sequence, 1))
                if needed + len(self.running) > len(self.pool.free):
                    break
                self.pool.resize(sequence.pages, len(sequence.tokens))
                sequence.slot = self.free_slots.pop()
                self.running.append(sequence)
                admitted.append(sequence)
            self.waiting.popleft()
        return admitted

    def next_pieces(self) -> list[Piece]:
        """The next pass of prefill, which stops short of each sequence's last token."""
        pieces: list[Piece] = []
        for sequence in self.running:
            end = len(sequence.tokens) - 1
            starts = range(sequence.cached, end, self.piece_width)[: self.max_pieces - len(pieces)]
            pieces += [Piece(sequence, at, min(self.piece_width, end - at)) for at in starts]
        return pieces

    def reserve_burst(self, rounds: int) -> tuple[list[Sequence], int]:
        """Reserve pages for the worst case: shorten the burst, and then preempt, until they fit."""
        while True:
            rows = [sequence for sequence in self.running if sequence.prefilled]
            needed = sum(self.pool.shortfall(s.pages, self._reach(s, rounds)) for s in rows)
            if needed <= len(self.pool.free):
                break
            if rounds > 1:
                rounds //= 2
            else:
                self.preempt()
        for sequence in rows:
            self.pool.resize(sequence.pages, self._reach(sequence, rounds))
        return rows, rounds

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
                self.pool.resize(sequence.pages, len(sequence.tokens))
                running.append(sequence)
        self.running = running
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()

    def check(self) -> None:
        """Assert that each page and slot is either free or held by one running sequence."""
        held = [page for sequence in self.running for page in sequence.pages]
        assert sorted(held + self.pool.free) == list(range(self.pool.num_pages))
        slots = [sequence.slot for sequence in self.running] + self.free_slots
        assert len(slots) == self.num_slots and set(slots) == set(range(self.num_slots))
        assert not any(s.pages or s.cached or s.slot is not None for s in self.waiting)
        assert not any(self.pool.shortfall(s.pages, s.cached) for s in self.running)

    def _reach(self, sequence: Sequence, rounds: int) -> int:
        """The longest that a sequence can be after `rounds` rounds."""
        return min(len(sequence.tokens) + rounds * self.round_width, sequence.max_length)

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.pool.resize(sequence.pages, 0)
        self.free_slots.append(sequence.slot)
        sequence.slot, sequence.cached = None, 0
