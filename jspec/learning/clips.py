"""The host's side of the tape: which sequences are recorded, and which stretches a step takes.

Few sequences are recorded at once, since a drafter has time to learn from only a little of a busy
engine's text. Half of the clips are left for stretches that have ended.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from jspec.decode.tape import IDLE
from jspec.learning.rows import PIECE, Row, lay_out
from jspec.plan.learning import Learning
from jspec.scheduler.sequence import Sequence

_MOST_USES = 4  # Of one anchor. As many as `jspec train` makes passes.
_LEAST_CONTEXT = 2


class Excerpt(NamedTuple):
    """A lesson, but for the states, which are on the tape."""

    row: Row
    sources: Int[Any, " length"]
    """Each position's place on the tape, with the clips end to end. Padding is past the end."""
    anchors: Int[Any, " rounds"]

    @classmethod
    def blank(cls, sizes: Learning) -> Self:
        sources = np.full(sizes.row, sizes.tape.clips * sizes.tape.length, np.int32)
        return cls(lay_out([], sizes.row), sources, np.full(sizes.anchors, -1, np.int32))


@dataclass(eq=False)
class Clip:
    """Its last token has no state yet, and is only a thing to predict."""

    sequence: Sequence | None = None
    """While it is being recorded."""
    slot: int = IDLE
    start: int = 0
    context: int = _LEAST_CONTEXT
    """How many tokens come before the first that could be drafted."""
    tokens: list[int] = field(default_factory=list)
    uses: Int[np.ndarray, " length"] = field(default_factory=lambda: np.zeros(0, int))


class Clips:
    """One replica's."""

    def __init__(self, sizes: Learning, drafts: int, random: np.random.Generator) -> None:
        self._sizes, self._drafts, self._random = sizes, drafts, random
        self._clips = [Clip() for _ in range(sizes.tape.clips)]
        self._cut_short: list[Sequence] = []
        """Those whose clips are full. They go on in others, or long answers would go unseen."""

    @property
    def aims(self) -> Int[np.ndarray, "2 clips"]:
        """The tape's slots and starts."""
        return np.array([(clip.slot, clip.start) for clip in self._clips], np.int32).T

    def update(self) -> None:
        """Take in new tokens. It must run between a sequence leaving a slot and getting one."""
        for clip in self._clips:
            if (sequence := clip.sequence) is None:
                continue
            if sequence.slot == clip.slot:
                end = min(sequence.num_computed_tokens + 1, clip.start + len(clip.uses))
                clip.tokens += sequence.tokens[clip.start + len(clip.tokens) : end]
            if is_full := len(clip.tokens) == len(clip.uses):
                self._cut_short.append(sequence)
            if is_full or sequence.finished or sequence.slot != clip.slot:
                clip.sequence, clip.slot = None, IDLE

    def follow(self, running: list[Sequence]) -> None:
        """Before a burst: begin clips, the newest sequences first."""
        self.update()
        followed = {clip.sequence for clip in self._clips} - {None}
        room, length = len(self._clips) // 2 - len(followed), self._sizes.tape.length
        cut_short, self._cut_short = set(self._cut_short), []
        for sequence in sorted(running, key=cut_short.__contains__)[::-1] if room else ():
            # Bursts in flight may take it this far, and will not record it.
            start = max(
                sequence.num_computed_tokens + sequence.ahead, len(sequence.tokens) - length // 2
            )
            context = max(sequence.prompt_length + 1 - start, _LEAST_CONTEXT)
            is_private = bool(sequence.cache_salt)  # The drafter is everyone's.
            if sequence in followed or sequence.finished or is_private or not room:
                continue
            if start + context < sequence.max_length and sequence.slot is not None:
                spare = (n for n, clip in enumerate(self._clips) if clip.sequence is None)
                number = min(spare, key=lambda n: self._worth(self._clips[n]))
                uses = np.zeros(length, int)
                self._clips[number] = Clip(sequence, sequence.slot, start, context, [], uses)
                room -= 1

    @property
    def suffice(self) -> bool:
        """For a step that is worth its time. Short answers may never fill one."""
        clips = [self._clips[number] for number in self._chosen()]
        grows = any(clip.sequence for clip in clips)
        return sum(len(self._anchors(clip)) for clip in clips) >= self._sizes.anchors / (
            1 if grows else 4
        )

    def draw(self) -> tuple[Excerpt, int]:
        """The anchors that have been used least, and how many of them are new."""
        sizes, numbers = self._sizes, self._chosen()
        clips = [self._clips[number] for number in numbers]
        row = lay_out(
            [(np.array(c.tokens[: c.context]), np.array(c.tokens[c.context :])) for c in clips],
            sizes.row,
        )
        (_, sources, anchors), new = Excerpt.blank(sizes), 0
        choices: list[tuple[Clip, int, int]] = []
        for number, clip, first in zip(
            numbers, clips, np.unique(row.first[row.end > 0]), strict=True
        ):
            known = len(clip.tokens) - 1
            sources[first : first + known] = number * sizes.tape.length + np.arange(known)
            choices += [(clip, anchor, first + anchor) for anchor in self._anchors(clip).tolist()]
        ranks = [clip.uses[anchor] for clip, anchor, _ in choices] + self._random.random(
            len(choices)
        )
        for index, choice in enumerate(np.argsort(ranks)[: sizes.anchors]):
            clip, anchor, anchors[index] = choices[choice]
            new += not clip.uses[anchor]
            clip.uses[anchor] += 1
        return Excerpt(row, sources, anchors), new

    def _anchors(self, clip: Clip) -> Int[np.ndarray, " anchors"]:
        """Those that can still be used. While it is recorded, the last wait for their answers."""
        end = len(clip.tokens) - (1 if clip.sequence is None else self._drafts)
        anchors = np.arange(clip.context - 1, end)
        return anchors[clip.uses[anchors] < _MOST_USES]

    def _worth(self, clip: Clip) -> float:
        return float((0.5 ** clip.uses[self._anchors(clip)]).sum())

    def _chosen(self) -> list[int]:
        """The clips that fill a row with most that is new."""
        pieces = [math.ceil(len(clip.tokens) / PIECE) for clip in self._clips]
        worths = [
            self._worth(clip) / max(n, 1) for clip, n in zip(self._clips, pieces, strict=True)
        ]
        chosen, room = [], self._sizes.row // PIECE
        for number in np.argsort(worths)[::-1].tolist():
            if worths[number] and pieces[number] <= room:
                chosen.append(number)
                room -= pieces[number]
        return chosen
