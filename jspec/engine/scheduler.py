"""Who runs next: first come, first served, within the slots and pages there are."""

from collections import deque
from typing import NamedTuple

from jspec.engine.pages import GONE, PagePool
from jspec.engine.sequence import Sequence
from jspec.layers import CacheLayout

_PIECE_WIDTH = 32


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
    ) -> None:
        self.pool = PagePool(layout.num_pages, layout.page_size)
        self.window_pool = PagePool(layout.window_pages, layout.page_size)
        self.window = window
        self.num_slots = layout.num_slots
        self.piece_width = min(_PIECE_WIDTH, max_prefill_tokens)
        self.max_pieces = max_prefill_tokens // self.piece_width
        self.num_drafts, self.predicted_drafts = num_drafts, max(predicted_drafts, num_drafts)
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
        for sequence in rows:
            self.pool.resize(sequence.pages, self._reach(sequence, rounds))
            self._slide(sequence, self._reach(sequence, rounds))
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
                self._slide(sequence, sequence.cached)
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
        """The longest that a sequence can be after `rounds` rounds."""
        drafts = self.predicted_drafts if sequence.prediction else self.num_drafts
        return min(len(sequence.tokens) + rounds * (drafts + 1), sequence.max_length)

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.pool.resize(sequence.pages, 0)
        self.window_pool.resize(sequence.window_pages, 0)
        self.free_slots.append(sequence.slot)
        sequence.slot, sequence.cached = None, 0
