"""Prefix caching: a sequence starts from the pages of earlier ones that began as it does.

A page's key covers every token up to its end, and one more, because EAGLE and MTP heads pair each
position with the token after it. At least one position is always prefilled, from which a drafter
takes the state that it keeps by slot.

Recurrent state and sliding windows cannot be rebuilt from pages. A model that has them starts only
from a checkpoint: a copy of both as they were at a page's end, kept in a slot that is idle.
"""

import hashlib
from array import array
from collections import OrderedDict
from typing import NamedTuple

from jspec.engine.pages import PagePool
from jspec.engine.sequence import Sequence
from jspec.plan.prefixes import Reuse

_LEAST_GAIN = 2  # Pages. A checkpoint costs a pass of prefill.


class Checkpoint(NamedTuple):
    slot: int
    window_pages: list[int]


class Match(NamedTuple):
    pages: list[int]
    """To start from."""
    checkpoint: Checkpoint | None = None
    known: int = 0
    """How many pages were found, with or without a checkpoint."""


class Prefixes:
    def __init__(self, reuse: Reuse, pool: PagePool, window_pool: PagePool) -> None:
        self._reuse, self._pool, self._window_pool = reuse, pool, window_pool
        self._page_size = pool.page_size
        self.checkpoints: OrderedDict[bytes, Checkpoint] = OrderedDict()
        """The longest unused first."""
        self._wanted = b""
        """The key that a request last found in common with others. Its checkpoint goes last."""

    def match(self, sequence: Sequence) -> Match:
        scored = sequence.prompt_logprobs
        if not self._reuse or (scored is not None and len(scored) < sequence.prompt_length):
            return Match([])
        keys, pages = self._keys(sequence, self._most(sequence)), []
        for key in keys:
            if key not in self._pool.by_key:
                break
            pages.append(self._pool.by_key[key])
        if self._reuse == "pages":
            return Match(pages)
        for count in range(len(pages), 0, -1):
            if checkpoint := self.checkpoints.get(keys[count - 1]):
                return Match(pages[:count], checkpoint, len(pages))
        return Match([], None, len(pages))

    def should_wait(self, sequence: Sequence, match: Match, running: list[Sequence]) -> bool:
        """Whether one of `running` is on its way to a checkpoint that this one would gain from."""
        index = len(match.pages) + _LEAST_GAIN - 1
        key = sequence.keys[index : min(index + 1, self._most(sequence))]
        return bool(key) and any(s.marks and s.keys[index : index + 1] == key for s in running)

    def needs_spare_slot(self, match: Match) -> bool:
        """Whether a checkpoint for this prefix should be kept for the requests behind."""
        return match.known >= _LEAST_GAIN

    def take(self, sequence: Sequence, match: Match) -> None:
        sequence.pages, sequence.published = self._pool.share(match.pages), len(match.pages)
        sequence.cached = len(match.pages) * self._page_size
        if not sequence.generated:
            sequence.reused = sequence.cached
        if match.checkpoint:
            sequence.window_pages = self._window_pool.share(match.checkpoint.window_pages)
            self._wanted = sequence.keys[len(match.pages) - 1]
            self.checkpoints.move_to_end(self._wanted)

    def plan(self, sequence: Sequence, match: Match, idle_slots: int) -> None:
        """Offer a prompt's pages at once, or else mark where to make checkpoints.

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
                if end - start >= _LEAST_GAIN and len(sequence.marks) < self._room(idle_slots):
                    sequence.marks.append((start := end) * self._page_size)

    def publish(self, sequence: Sequence) -> None:
        """The newest cached position is left out, since a draft model may not have run on it."""
        if self._reuse:
            self._publish(sequence, (sequence.cached - 1) // self._page_size)
            index = sequence.observed // self._page_size
            while index and sequence.pages[index := index - 1] not in self._pool.drafted:
                self._pool.drafted.add(sequence.pages[index])

    def withdraw(self, sequence: Sequence) -> set[int]:
        """The pages that a departing sequence promised, and has not filled."""
        broken = sequence.pages[sequence.cached // self._page_size : sequence.published]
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
        """Whether a checkpoint for where it is would be new, and has room."""
        return self._room(idle_slots) > 0 and self._key_at(sequence) not in self.checkpoints

    def keep(self, sequence: Sequence, slot: int) -> None:
        self._publish(sequence, sequence.cached // self._page_size)
        pages = self._window_pool.share(sequence.window_pages)
        self.checkpoints[self._key_at(sequence)] = Checkpoint(slot, pages)

    def evict(self) -> int:
        """Give up a checkpoint, for its slot."""
        key = next((key for key in self.checkpoints if key != self._wanted), self._wanted)
        checkpoint = self.checkpoints.pop(key)
        self._window_pool.resize(checkpoint.window_pages, 0)
        return checkpoint.slot

    def _room(self, idle_slots: int) -> int:
        return idle_slots - (self._wanted in self.checkpoints)

    def _most(self, sequence: Sequence) -> int:
        return max(len(sequence.tokens) - 2, 0) // self._page_size

    def _key_at(self, sequence: Sequence) -> bytes:
        return self._keys(sequence, sequence.cached // self._page_size)[-1]

    def _publish(self, sequence: Sequence, count: int) -> None:
        if count > sequence.published:
            keys = self._keys(sequence, count)
            for index in range(sequence.published, count):
                self._pool.name(sequence.pages[index], keys[index])
            sequence.published = count

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        keys, size = sequence.keys, self._page_size
        for start in range(len(keys) * size, count * size, size):
            tokens = array("i", sequence.tokens[start : start + size + 1]).tobytes()
            keys.append(hashlib.sha256(b"".join([*keys[-1:], tokens])).digest())
        return keys[:count]
