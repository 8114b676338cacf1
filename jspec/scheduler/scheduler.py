"""Who runs next: first come, first served, within the slots and pages there are."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable

from jspec.layers import CacheLayout
from jspec.loader.adapters import Adapter
from jspec.plan.prefixes import Reuse
from jspec.scheduler.batch import Batch, Capacity, PrefillChunk, cut
from jspec.scheduler.pages import GONE, PagePool
from jspec.scheduler.prefix_cache import Match, PrefixCache
from jspec.scheduler.sequence import Sequence

_SLOTS_TO_SPARE_ONE = 8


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
        reuse: Reuse = None,
        lookahead: int = 1,
    ) -> None:
        self.pool = PagePool(layout.num_pages, layout.page_size)
        self.window_pool = PagePool(layout.window_pages, layout.page_size)
        self.window = window
        self.num_slots = layout.num_slots
        self.max_prefill_tokens, self._turns = max_prefill_tokens, itertools.count(1)
        self.num_drafts, self.predicted_drafts = num_drafts, max(predicted_drafts, num_drafts)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.free_slots = list(reversed(range(layout.num_slots)))
        self.preemptions = 0
        self.prefixes = PrefixCache(reuse, self.pool, self.window_pool, lookahead)
        self.copies: list[tuple[int, int]] = []
        """Recurrent state to copy before anything else runs: from which slot, to which."""
        self.has_room_for: Callable[[Adapter], bool] = bool
        """Replicas share their adapters, so no one of them can tell."""

    def can_admit(self) -> bool:
        return self._next_match() is not None

    def admit(self) -> list[Sequence]:
        """Start waiting sequences."""
        admitted = []
        while (match := self._next_match()) is not None:
            if not (sequence := self.waiting.popleft()).finished:
                self.prefixes.take(sequence, match)
                self.pool.resize(sequence.pages, self._reach(sequence, 0))
                sequence.slot = self._take_slot()
                if match.snapshot:
                    self.copies.append((match.snapshot.slot, sequence.slot))
                self.running.append(sequence)
                sequence.admitted_at = sequence.admitted_at or time.monotonic()
                self.prefixes.plan(sequence, match, self._idle_slots)
                admitted.append(sequence)
        return admitted

    def decoding(self) -> list[Sequence]:
        """The sequences that could take part in a round now."""
        return [s for s in self.running if s.prefilled and not s.awaits_mask]

    def lacking(self, rows: int) -> dict[Sequence, int]:
        """The tokens to prefill next, oldest sequence first, if only `rows` prompts may end.

        A prompt's last token needs a row and a mask, since the first token comes from it.
        """
        lacking = {}
        for s in self.running:
            end = len(s.tokens) - 1
            if s.snapshot_positions:
                end = s.snapshot_positions[0]
            elif rows and not (s.generated or s.awaits_mask):
                end, rows = end + 1, rows - 1
            if end > s.num_computed_tokens:
                lacking[s] = end - s.num_computed_tokens
        return lacking

    def schedule(
        self, decoding: list[Sequence], capacity: Capacity, rounds: int
    ) -> tuple[Batch, int]:
        """Fill a program, and reserve pages for the worst case of so many rounds.

        If the pages run out it takes fewer rounds, and then preempts.
        """
        for sequence in self.running:
            self._slide(sequence, sequence.num_computed_tokens)
        rows = self.most_overdue(decoding, capacity)
        while not self._has_room(rows, rounds):
            if rounds > 1:
                rounds //= 2
            else:
                self.preempt()
                rows = [sequence for sequence in rows if sequence.slot is not None]
        lacking = self.lacking(capacity.rows) if capacity.tokens else {}
        chunks: list[PrefillChunk] = []
        shares = capacity.share(lacking.values(), len(rows), self.max_prefill_tokens)
        for sequence, share in zip(lacking, shares, strict=True):
            start = sequence.num_computed_tokens
            chunks += cut(sequence, start, start + share, capacity.width)
            self._slide(sequence, start + share)
        rounds, ending = 1 if chunks else rounds, sum(chunk.ends_prompt for chunk in chunks)
        rows = self.most_overdue(rows, capacity._replace(rows=capacity.rows - ending))
        self._reserve(rows, rounds)
        for chunk in chunks:  # Or a crowd of new requests would go ahead of a running stream.
            chunk.sequence.turn = next(self._turns)
        return Batch(rows, chunks), rounds

    def most_overdue(self, decoding: list[Sequence], capacity: Capacity) -> list[Sequence]:
        """As many as fit. While the program for all of them compiles, they take turns."""
        room = capacity.rows_for(len(decoding))
        return decoding if room == len(decoding) else sorted(decoding, key=lambda s: s.turn)[:room]

    def reserve_ahead(self, rows: list[Sequence], rounds: int) -> bool:
        """For a burst behind one in flight, which must not preempt. False if there is no room."""
        if has_room := self._has_room(rows, rounds):
            self._reserve(rows, rounds)
        return has_room

    def lend_pages(self, rows: list[Sequence], rounds: int, nodes: int, limit: int) -> None:
        """For the nodes of trees, while there are pages to spare, up to a length of `limit`.

        A row that gets none verifies a smaller tree. `free_finished` takes them back.
        """
        for sequence in rows:
            end = min(self._reach(sequence, rounds) + nodes, limit)
            held = [(self.pool, sequence.pages), (self.window_pool, sequence.window_pages)]
            held = held[: 1 + bool(self.window)]
            if all(pool.shortfall(pages, end) <= len(pool.free) for pool, pages in held):
                for pool, pages in held:
                    pool.resize(pages, end)

    def missed(self, rows: list[Sequence]) -> dict[Sequence, int]:
        """How many tokens a drafter with deferred prefill must see before it drafts for these."""
        coming = set[int]()
        for sequence in rows:
            if sequence.drafter_lags:
                self.prefixes.skip_drafted(sequence, coming)
        return {s: s.num_computed_tokens - s.observed for s in rows if s.drafter_lags}

    def make_snapshots(self) -> None:
        """After a pass of prefill, for the sequences that it brought to a mark."""
        for sequence in self.running:
            if sequence.snapshot_positions[:1] == [sequence.num_computed_tokens]:
                del sequence.snapshot_positions[0]
                if self.prefixes.can_keep(sequence, self._idle_slots):
                    assert sequence.slot is not None
                    self._slide(sequence, sequence.num_computed_tokens)
                    self.prefixes.keep(sequence, slot := self._take_slot())
                    self.copies.append((sequence.slot, slot))

    def preempt(self) -> None:
        """Send the youngest running sequence back to the queue, to be prefilled again."""
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        sequence.preemptions += 1

    def start_over(self) -> None:
        """The device's state is gone, and every cached prefix with it."""
        while self.running:
            self.preempt()
        self.forget_prefixes()
        self.copies.clear()

    def forget_prefixes(self) -> None:
        """Running sequences keep their pages."""
        while self.prefixes.snapshots:
            self.free_slots.append(self.prefixes.evict())
        for page in range(self.pool.num_pages):
            self.pool.forget(page)

    def free_finished(self) -> None:
        """Take back the slots of finished sequences, and every page that holds nothing."""
        running, stranded, unfilled = [], [], set[int]()
        for sequence in self.running:
            if unfilled and not unfilled.isdisjoint(sequence.pages):
                unfilled |= self._release(sequence)  # It relied on one that has left.
                stranded.append(sequence)
                continue
            self.prefixes.publish(sequence)
            if sequence.finished:
                unfilled |= self._release(sequence)
            else:
                self.pool.resize(sequence.pages, self._reach(sequence, 0))
                self._slide(
                    sequence,
                    min(sequence.num_computed_tokens + sequence.ahead, sequence.max_length),
                )
                running.append(sequence)
        self.running = running
        self.waiting.extendleft(reversed(stranded))
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()

    def most_drafts(self, sequence: Sequence) -> int:
        return self.predicted_drafts if sequence.prediction else self.num_drafts

    def check(self) -> None:
        """Assert that each slot has one use, and that each page's holders are counted."""
        snapshots = list(self.prefixes.snapshots.values())
        windows = [s.window_pages for s in self.running] + [c.window_pages for c in snapshots]
        for pool, held in (self.pool, [s.pages for s in self.running]), (self.window_pool, windows):
            counts = Counter(page for pages in held for page in pages if page != GONE)
            assert pool.ref_counts == [counts[page] for page in range(pool.num_pages)]
            assert sorted([*counts, *pool.free]) == list(range(pool.num_pages))
        slots = [s.slot for s in self.running] + [c.slot for c in snapshots] + self.free_slots
        assert len(slots) == self.num_slots and set(slots) == set(range(self.num_slots))
        assert not any(s.pages or s.num_computed_tokens or s.slot is not None for s in self.waiting)
        assert not any(self.pool.shortfall(s.pages, s.num_computed_tokens) for s in self.running)

    @property
    def _idle_slots(self) -> int:
        """Free, or holding a snapshot."""
        return self.num_slots - len(self.running)

    def _take_slot(self) -> int:
        return self.free_slots.pop() if self.free_slots else self.prefixes.evict()

    def _next_match(self) -> Match | None:
        """If the queue's head can start. Each running sequence is left a page, or they thrash."""
        if not (self.waiting and self._idle_slots):
            return None
        if (sequence := self.waiting[0]).finished:
            return Match([])
        if sequence.adapter and not self.has_room_for(sequence.adapter):
            return None
        match = self.prefixes.match(sequence)
        crowded = self._idle_slots == 1 and len(self.waiting) > 1
        if (
            crowded
            and self.num_slots >= _SLOTS_TO_SPARE_ONE
            and self.prefixes.needs_spare_slot(match)
        ):
            return None
        needed = self.pool.shortfall(match.pages, self._reach(sequence, 1))
        needed += sum(page in self.pool.free for page in match.pages)
        fits = needed + len(self.running) <= len(self.pool.free)
        return (
            match if fits and not self.prefixes.should_wait(sequence, match, self.running) else None
        )

    def _reserve(self, rows: list[Sequence], rounds: int) -> None:
        for sequence in rows:
            sequence.turn = next(self._turns)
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
            self.window_pool.trim(sequence.window_pages, sequence.num_computed_tokens - self.window)
            self.window_pool.resize(sequence.window_pages, end)

    def _reach(self, sequence: Sequence, rounds: int) -> int:
        """The longest that a sequence can be after those in flight, and `rounds` more rounds."""
        growth = sequence.ahead + rounds * (self.most_drafts(sequence) + 1)
        length = max(len(sequence.tokens) + growth, sequence.prompt_length + 1)  # From prefill.
        return min(length, sequence.max_length)

    def _release(self, sequence: Sequence) -> set[int]:
        """Returns the pages that others may have counted on it to fill."""
        assert sequence.slot is not None
        unfilled = self.prefixes.withdraw(sequence)
        self.pool.resize(sequence.pages, 0)
        self.window_pool.resize(sequence.window_pages, 0)
        self.free_slots.append(sequence.slot)
        sequence.slot, sequence.snapshot_positions = None, []
        sequence.num_computed_tokens = sequence.observed = sequence.ahead = sequence.published = 0
        return unfilled
