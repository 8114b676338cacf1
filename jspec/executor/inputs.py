"""Sequences as the padded arrays that the device programs take."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PyTree

from jspec.decode.prefill import PrefillBatch
from jspec.decode.state import DecodeBatch, Drafts, StepFlags
from jspec.drafters.prediction import Predictions
from jspec.executor.padding import Padding
from jspec.executor.sampling_inputs import sampling_inputs
from jspec.layers import CacheLayout
from jspec.plan.memory import Memory
from jspec.scheduler.scheduler import PrefillChunk
from jspec.scheduler.sequence import Sequence
from jspec.text.grammar import ANY

_SHORT_PREDICTION = 4096


def join_replicas(inputs: list[PyTree]) -> PyTree:
    """Several replicas' arrays get a leading axis."""
    return jax.tree.map(lambda *each: np.stack(each), *inputs) if len(inputs) > 1 else inputs[0]


def split_replicas(outputs: PyTree, replicas: int) -> list[PyTree]:
    if replicas == 1:
        return [outputs]
    return [jax.tree.map(operator.itemgetter(index), outputs) for index in range(replicas)]


def prediction_width(sequences: list[Sequence], limit: int) -> int:
    """Predictions are sent with every burst, so short ones are not padded to the limit."""
    longest = max(len(sequence.prediction) for sequence in sequences)
    return longest and (min(_SHORT_PREDICTION, limit) if longest <= _SHORT_PREDICTION else limit)


@dataclass(frozen=True)
class InputBuilder(Padding):
    """Pads to `rows` rows. Padding is finished, greedy, unadjusted and in no slot."""

    layout: CacheLayout
    max_pages: int

    @classmethod
    def of(cls, rows: int, memory: Memory) -> Self:
        return cls(rows, memory.layout, math.ceil(memory.max_model_len / memory.layout.page_size))

    def pieces(self, pieces: list[PrefillChunk]) -> PrefillBatch:
        return PrefillBatch(
            slots=self.column((piece.sequence.slot for piece in pieces), self.layout.num_slots),
            starts=self.column((piece.start for piece in pieces), 0),
            counts=self.column((piece.size for piece in pieces), 0),
            **self._page_tables([piece.sequence for piece in pieces]),
        )

    def draft(self, sequences: list[Sequence], settings: StepFlags) -> DecodeBatch:
        """Only the first draft can be told what its grammar allows."""
        return self._rows(sequences, settings, *self._masks(sequences, settings, None))

    def burst(
        self, sequences: list[Sequence], settings: StepFlags, drafts: Drafts | None = None
    ) -> DecodeBatch:
        if drafts is None and settings.sampling.mask_words and settings.num_drafts:
            tokens = self.table((), settings.num_drafts, 0)
            drafts = Drafts(tokens, self.column((), 0), self.column((), False))
        return self._rows(sequences, settings, *self._masks(sequences, settings, drafts))

    def _rows(
        self, sequences: list[Sequence], settings: StepFlags, allowed: Any, drafts: Drafts | None
    ) -> DecodeBatch:
        return DecodeBatch(
            slots=self.column((s.slot for s in sequences), self.layout.num_slots),
            lengths=self.column((len(s.tokens) for s in sequences), 1),
            max_lengths=self.column((s.max_length for s in sequences), 1),
            **self._page_tables(sequences),
            sampling=sampling_inputs(
                self,
                sequences,
                settings.sampling,
                allowed,
                num_drafts=settings.num_drafts,
                words=settings.sampling.mask_words,
                coupled=allowed is not None,
            ),
            predictions=self._predictions(sequences, settings.prediction_width),
            speculating=self.column((s.params.speculate for s in sequences), False),
            drafts=drafts,
        )

    def _masks(
        self, sequences: list[Sequence], settings: StepFlags, drafts: Drafts | None
    ) -> tuple[Any, Drafts | None]:
        """Each row's drafts are cut before the first that its grammar forbids."""
        if not settings.sampling.mask_words:
            return None, None
        tokens = np.asarray(drafts.tokens) if drafts else self.table((), 0, 0)
        lengths: Any = np.array(drafts.lengths) if drafts else self.column((), 0)
        allowed: Any = np.full((self.rows, tokens.shape[1] + 1, settings.sampling.mask_words), ANY)
        for row, sequence in enumerate(sequences):
            if sequence.grammar:
                masks = sequence.grammar.masks(tokens[row, : lengths[row]].tolist())
                allowed[row, : len(masks)], lengths[row] = masks, len(masks) - 1
        return allowed, drafts and drafts._replace(lengths=lengths)

    def _page_tables(self, sequences: list[Sequence]) -> dict[str, Any]:
        table = functools.partial(self.table, width=self.max_pages, padding=0)
        windows = table(s.window_pages for s in sequences) if self.layout.window_pages else None
        return {"page_table": table(s.pages for s in sequences), "window_table": windows}

    def _predictions(self, sequences: list[Sequence], width: int) -> Predictions | None:
        if not width:
            return None
        return Predictions(
            tokens=self.table((s.prediction for s in sequences), width, 0),
            lengths=self.column((len(s.prediction) for s in sequences), 0),
            cursors=self.column((s.cursor for s in sequences), 0),
            prompt_lengths=self.column((s.prompt_length for s in sequences), 0),
        )
