"""Prefix caching: a sequence starts from the pages of earlier ones that began as it does.

A page's key covers every token up to its end, and one more, because EAGLE and MTP heads pair each
position with the token after it. With several MTP modules, this lookahead is a token for each. At
least so many positions are always prefilled, from which a drafter takes the state it keeps by slot.

Recurrent state and sliding windows cannot be rebuilt from pages. A model that has them starts only
from a snapshot: a copy of both as they were at a page's end, kept in a slot that is idle.
"""

import hashlib
from array import array
from collections import OrderedDict
from typing import NamedTuple

from jspec.plan.prefixes import Reuse
from jspec.scheduler.pages import PagePool
from jspec.scheduler.sequence import Sequence

_LEAST_GAIN = 2  # Pages. A snapshot costs a pass of prefill.


class Snapshot(NamedTuple):
    slot: int
    window_pages: list[int]


class Match(NamedTuple):
    pages: list[int]
    """To start from."""
    snapshot: Snapshot | None = None
    known: int = 0
    """How many pages were found, with or without a snapshot."""


class PrefixCache:
    def __init__(self, reuse: Reuse, pool: PagePool, window_pool: PagePool, lookahead: int) -> None:
        self._reuse, self._pool, self._window_pool = reuse, pool, window_pool
        self._page_size, self._lookahead = pool.page_size, lookahead
        self.snapshots: OrderedDict[bytes, Snapshot] = OrderedDict()
        """The longest unused first."""
        self._wanted = b""
        """The key that a request last found in common with others. Its snapshot goes last."""

    def match(self, sequence: Sequence) -> Match:
        if not self._reuse:
            return Match([])
        # A token's logprobs come from a pass over the token before it.
        before = int(min(sequence.unscored, len(sequence.tokens))) - 1
        keys, pages = self._keys(sequence, min(self._most(sequence), before // self._page_size)), []
        for key in keys:
            if key not in self._pool.by_key:
                break
            pages.append(self._pool.by_key[key])
        if self._reuse == "pages":
            return Match(pages)
        for count in range(len(pages), 0, -1):
            if snapshot := self.snapshots.get(keys[count - 1]):
                return Match(pages[:count], snapshot, len(pages))
        return Match([], None, len(pages))

    def should_wait(self, sequence: Sequence, match: Match, running: list[Sequence]) -> bool:
        """Whether one of `running` is on its way to a snapshot that this one would gain from."""
        index = len(match.pages) + _LEAST_GAIN - 1
        key = sequence.keys[index : min(index + 1, self._most(sequence))]
        return bool(key) and any(
            s.snapshot_positions and s.keys[index : index + 1] == key for s in running
        )

    def needs_spare_slot(self, match: Match) -> bool:
        """Whether a snapshot for this prefix should be kept for the requests behind."""
        return match.known >= _LEAST_GAIN

    def take(self, sequence: Sequence, match: Match) -> None:
        sequence.pages, sequence.published = self._pool.share(match.pages), len(match.pages)
        sequence.num_computed_tokens = len(match.pages) * self._page_size
        if not sequence.generated:
            sequence.reused = sequence.num_computed_tokens
        if match.snapshot:
            sequence.window_pages = self._window_pool.share(match.snapshot.window_pages)
            self._wanted = sequence.keys[len(match.pages) - 1]
            self.snapshots.move_to_end(self._wanted)

    def plan(self, sequence: Sequence, match: Match, idle_slots: int) -> None:
        """Offer a prompt's pages at once, or else mark where to make snapshots.

        Prefill goes oldest first, and caches a whole pass before it attends. So a page that is only
        promised is filled in time for any later sequence.
        """
        if self._reuse == "pages":
            self._publish(sequence, self._most(sequence))
        elif self._reuse:
            start = len(match.pages)
            if match.known - start >= _LEAST_GAIN:
                self._wanted = sequence.keys[match.known - 1]
            for end in match.known, self._most(sequence):  # Where it parts from others, and ends.
                if end - start >= _LEAST_GAIN and len(sequence.snapshot_positions) < self._room(
                    idle_slots
                ):
                    sequence.snapshot_positions.append((start := end) * self._page_size)

    def publish(self, sequence: Sequence) -> None:
        """The newest cached position is left out, since a draft model may not have run on it."""
        if self._reuse:
            settled = sequence.num_computed_tokens - self._lookahead
            self._publish(sequence, settled // self._page_size)
            index = sequence.observed // self._page_size
            while index and sequence.pages[index := index - 1] not in self._pool.drafted:
                self._pool.drafted.add(sequence.pages[index])

    def withdraw(self, sequence: Sequence) -> set[int]:
        """The pages that a departing sequence promised, and has not filled."""
        broken = sequence.pages[
            sequence.num_computed_tokens // self._page_size : sequence.published
        ]
        for page in broken:
            self._pool.forget(page)
        return set(broken)

    def skip_drafted(self, sequence: Sequence, coming: set[int]) -> None:
        """Move a lagging drafter past pages that it has filled, or is about to for others."""
        if self._reuse == "pages":
            whole = sequence.pages[: self._most(sequence)]
            for index in range(sequence.observed // self._page_size, len(whole)):
                if whole[index] not in self._pool.drafted and whole[index] not in coming:
                    break
                sequence.observed = (index + 1) * self._page_size
            coming.update(whole)

    def can_keep(self, sequence: Sequence, idle_slots: int) -> bool:
        """Whether a snapshot for where it is would be new, and has room."""
        return self._room(idle_slots) > 0 and self._key_at(sequence) not in self.snapshots

    def keep(self, sequence: Sequence, slot: int) -> None:
        self._publish(sequence, sequence.num_computed_tokens // self._page_size)
        pages = self._window_pool.share(sequence.window_pages)
        self.snapshots[self._key_at(sequence)] = Snapshot(slot, pages)

    def evict(self) -> int:
        """Give up a snapshot, for its slot."""
        key = next((key for key in self.snapshots if key != self._wanted), self._wanted)
        snapshot = self.snapshots.pop(key)
        self._window_pool.resize(snapshot.window_pages, 0)
        return snapshot.slot

    def _room(self, idle_slots: int) -> int:
        return idle_slots - (self._wanted in self.snapshots)

    def _most(self, sequence: Sequence) -> int:
        return max(len(sequence.tokens) - 1 - self._lookahead, 0) // self._page_size

    def _key_at(self, sequence: Sequence) -> bytes:
        return self._keys(sequence, sequence.num_computed_tokens // self._page_size)[-1]

    def _publish(self, sequence: Sequence, count: int) -> None:
        if count > sequence.published:
            keys = self._keys(sequence, count)
            for index in range(sequence.published, count):
                self._pool.name(sequence.pages[index], keys[index])
            sequence.published = count

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        keys, size = sequence.keys, self._page_size
        salt = sequence.cache_salt + (sequence.adapter.digest if sequence.adapter else b"")
        for start in range(len(keys) * size, count * size, size):
            tokens = array("i", sequence.tokens[start : start + size + self._lookahead]).tobytes()
            keys.append(hashlib.sha256((keys[-1] if keys else salt) + tokens).digest())
        return keys[:count]
