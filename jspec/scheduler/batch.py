"""The work of one step, and how much of it a compiled program can take."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jspec.scheduler.sequence import Sequence


class PrefillChunk(NamedTuple):
    """Consecutive tokens of one sequence, to be prefilled in one row."""

    sequence: Sequence
    start: int
    size: int

    @property
    def ends_prompt(self) -> bool:
        return self.start + self.size == len(self.sequence.tokens)


class Batch(NamedTuple):
    decoding: list[Sequence]
    chunks: list[PrefillChunk]

    @property
    def rows(self) -> list[Sequence]:
        """The sequences that get tokens: those that decode, then those that get their first."""
        return self.decoding + [chunk.sequence for chunk in self.chunks if chunk.ends_prompt]


class Capacity(NamedTuple):
    rows: int
    drafts: int = 0
    """In each row: the length of a chain, or the nodes of a tree."""
    tokens: int = 0
    """Of a pass that can prefill, those of the rows that decode included."""
    chunks: int = 0
    width: int = 1
    """The most tokens in a chunk."""

    def rows_for(self, decoding: int) -> int:
        """How many of so many decoding sequences fit. Prompts are always left some room."""
        most = (self.tokens - 1) // (self.drafts + 1) if self.tokens else self.rows
        return min(decoding, self.rows, most)

    def share(self, lacking: Iterable[int], decoding: int, most: int) -> list[int]:
        """The tokens that each prompt gets, in order, beside so many decoding sequences."""
        tokens = min(self.tokens - self.rows_for(decoding) * (self.drafts + 1), most)
        chunks, shares = self.chunks, []
        for wanted in lacking:
            shares.append(share := min(wanted, tokens, chunks * self.width))
            tokens, chunks = tokens - share, chunks - math.ceil(share / self.width)
        return shares


def cut(sequence: Sequence, start: int, end: int, width: int) -> Iterator[PrefillChunk]:
    return (PrefillChunk(sequence, at, min(width, end - at)) for at in range(start, end, width))
