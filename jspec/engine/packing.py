"""Sequences as the padded arrays that the device programs take."""

import functools
import math
import operator
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PyTree

from jspec.decode.prefill import Pieces
from jspec.decode.state import (
    MAX_BIASED_TOKENS,
    MAX_STOP_TOKENS,
    Adjustments,
    Drafts,
    Guidance,
    Predictions,
    Randomness,
    Rows,
    Settings,
)
from jspec.engine.guide import ANY
from jspec.engine.scheduler import Piece
from jspec.engine.sequence import Sequence
from jspec.layers import CacheLayout
from jspec.plan.memory import Memory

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


def settings_for(sequences: list[Sequence], base: Settings) -> Settings:
    """Switch on the costly features that some sequence uses."""
    options = [sequence.params for sequence in sequences]
    return replace(
        base,
        sampled=any(p.temperature for p in options),
        adjusted=any(
            p.repetition_penalty != 1
            or p.frequency_penalty
            or p.presence_penalty
            or p.logit_bias
            or p.min_tokens
            for p in options
        ),
        logprobs=any(p.logprobs is not None for p in options),
        mask_words=max((s.guide.words for s in sequences if s.guide), default=0),
    )


@dataclass(frozen=True)
class Packer:
    """Pads to `rows` rows. Padding is finished, greedy, unadjusted and in no slot."""

    rows: int
    layout: CacheLayout
    max_pages: int

    @classmethod
    def of(cls, rows: int, memory: Memory) -> Self:
        return cls(rows, memory.layout, math.ceil(memory.max_model_len / memory.layout.page_size))

    def pieces(self, pieces: list[Piece]) -> Pieces:
        return Pieces(
            slots=self._column((piece.sequence.slot for piece in pieces), self.layout.num_slots),
            starts=self._column((piece.start for piece in pieces), 0),
            counts=self._column((piece.size for piece in pieces), 0),
            **self._page_tables([piece.sequence for piece in pieces]),
        )

    def draft(self, sequences: list[Sequence], settings: Settings) -> Rows:
        """Only the first draft can be told what its grammar allows."""
        return self._rows(sequences, settings, self._guidance(sequences, settings, None))

    def burst(
        self, sequences: list[Sequence], settings: Settings, drafts: Drafts | None = None
    ) -> Rows:
        if drafts is None and settings.mask_words and settings.num_drafts:
            tokens = self._table((), settings.num_drafts, 0)
            drafts = Drafts(tokens, self._column((), 0), self._column((), False))
        return self._rows(sequences, settings, self._guidance(sequences, settings, drafts))

    def _rows(
        self, sequences: list[Sequence], settings: Settings, guidance: Guidance | None
    ) -> Rows:
        return Rows(
            slots=self._column((s.slot for s in sequences), self.layout.num_slots),
            lengths=self._column((len(s.tokens) for s in sequences), 1),
            max_lengths=self._column((s.max_length for s in sequences), 1),
            **self._page_tables(sequences),
            stop_tokens=self._table((s.stop_tokens for s in sequences), MAX_STOP_TOKENS, -1),
            randomness=self._randomness(sequences, settings) if settings.sampled else None,
            adjustments=self._adjustments(sequences) if settings.adjusted else None,
            predictions=self._predictions(sequences, settings.prediction_width),
            speculating=self._column((s.params.speculate for s in sequences), False),
            guidance=guidance,
        )

    def _guidance(
        self, sequences: list[Sequence], settings: Settings, drafts: Drafts | None
    ) -> Guidance | None:
        """Each row's drafts are cut before the first that its grammar forbids."""
        if not settings.mask_words:
            return None
        tokens = np.asarray(drafts.tokens) if drafts else self._table((), 0, 0)
        lengths: Any = np.array(drafts.lengths) if drafts else self._column((), 0)
        allowed: Any = np.full((self.rows, tokens.shape[1] + 1, settings.mask_words), ANY)
        for row, sequence in enumerate(sequences):
            if sequence.guide:
                masks = sequence.guide.masks(tokens[row, : lengths[row]].tolist())
                allowed[row, : len(masks)], lengths[row] = masks, len(masks) - 1
        return Guidance(allowed, drafts and drafts._replace(lengths=lengths))

    def _page_tables(self, sequences: list[Sequence]) -> dict[str, Any]:
        table = functools.partial(self._table, width=self.max_pages, padding=0)
        windows = table(s.window_pages for s in sequences) if self.layout.window_pages else None
        return {"page_table": table(s.pages for s in sequences), "window_table": windows}

    def _randomness(self, sequences: list[Sequence], settings: Settings) -> Randomness:
        """Drafts lose their probabilities on the host, so beside a grammar all rows couple."""
        options = [s.params for s in sequences]
        return Randomness(
            temperature=self._column((p.temperature for p in options), 0.0),
            top_k=self._column((min(p.top_k, 2**30) if p.temperature else 0 for p in options), 0),
            top_p=self._column((p.top_p if p.temperature else 1 for p in options), 1.0),
            min_p=self._column((p.min_p for p in options), 0.0),
            keys=self._table((s.key for s in sequences), 2, np.uint32(0)),
            seeded=self._column((s.coupled or settings.mask_words for s in sequences), False),
        )

    def _adjustments(self, sequences: list[Sequence]) -> Adjustments:
        options = [s.params for s in sequences]
        biases = [p.logit_bias or {} for p in options]
        return Adjustments(
            repetition_penalty=self._column((p.repetition_penalty for p in options), 1.0),
            frequency_penalty=self._column((p.frequency_penalty for p in options), 0.0),
            presence_penalty=self._column((p.presence_penalty for p in options), 0.0),
            prompt_lengths=self._column((s.prompt_length for s in sequences), 0),
            min_lengths=self._column(
                (min(s.prompt_length + s.params.min_tokens, s.max_length) for s in sequences), 0
            ),
            bias_tokens=self._table(biases, MAX_BIASED_TOKENS, -1),
            bias_values=self._table((bias.values() for bias in biases), MAX_BIASED_TOKENS, 0.0),
        )

    def _predictions(self, sequences: list[Sequence], width: int) -> Predictions | None:
        if not width:
            return None
        return Predictions(
            tokens=self._table((s.prediction for s in sequences), width, 0),
            lengths=self._column((len(s.prediction) for s in sequences), 0),
            cursors=self._column((s.cursor for s in sequences), 0),
            prompt_lengths=self._column((s.prompt_length for s in sequences), 0),
        )

    def _column(self, values: Iterable[Any], padding: Any) -> Any:
        return self._table(([value] for value in values), 1, padding)[:, 0]

    def _table(self, rows: Iterable[Collection[Any]], width: int, padding: Any) -> Any:
        """Its dtype is the 32-bit kind of `padding`."""
        dtype = {int: np.int32, float: np.float32}.get(type(padding), type(padding))
        table = np.full((self.rows, width), padding, dtype)
        for index, row in enumerate(rows):
            table[index, : len(row)] = row if isinstance(row, array) else list(row)
        return table
