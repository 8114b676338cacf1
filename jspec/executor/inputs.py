"""Sequences as the padded arrays that the device programs take."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree, UInt32

from jspec.decode.state import DecodeBatch, PrefillBatch, StepFlags
from jspec.drafters import Proposal
from jspec.executor.blanks import stack
from jspec.executor.padding import Padding
from jspec.executor.sampling_inputs import sampling_inputs
from jspec.executor.state_ops import NewSequence
from jspec.plan.memory import Memory
from jspec.scheduler.batch import Batch, Capacity, PrefillChunk
from jspec.scheduler.sequence import Sequence
from jspec.text.grammar import ANY


def join_replicas(inputs: list[PyTree]) -> PyTree:
    """Several replicas' arrays get a leading axis."""
    return jax.tree.map(stack, *inputs) if len(inputs) > 1 else inputs[0]


def split_replicas(outputs: PyTree, replicas: int) -> list[PyTree]:
    if replicas == 1:
        return [outputs]
    return [jax.tree.map(operator.itemgetter(index), outputs) for index in range(replicas)]


@dataclass(frozen=True)
class InputBuilder:
    """Padding is finished, greedy, unadjusted and in no slot."""

    memory: Memory
    vocab_size: int
    has_adapters: bool = False
    has_temperatures: bool = False

    def new_sequence(self, sequence: Sequence | None) -> NewSequence:
        """For None, a write that is dropped."""
        pad, memory = Padding(1), self.memory
        sequence = sequence or Sequence(tokens=[], prompt_length=0, max_length=0)
        slot: Any = np.int32(memory.layout.num_slots if sequence.slot is None else sequence.slot)
        sizes = sequence.prompt_length, len(sequence.prediction), sequence.cursor
        prompt_length, predicted, cursor = Padding(3).column(sizes, 0)
        tokens = pad.table([sequence.tokens], memory.max_model_len, 0)[0]
        prediction = pad.table([sequence.prediction], memory.max_predicted_tokens, 0)[0]
        return NewSequence(slot, tokens, prompt_length, prediction, predicted, cursor)

    def burst(
        self,
        batch: Batch,
        capacity: Capacity,
        flags: StepFlags,
        rounds: int,
        drafts: Proposal | None = None,
    ) -> tuple[DecodeBatch, PrefillBatch | None, np.int32]:
        chunks = self.prefill(batch.chunks, capacity) if capacity.tokens else None
        return self.decode(batch, capacity.rows, flags, drafts), chunks, np.int32(rounds)

    def prefill(self, chunks: list[PrefillChunk], capacity: Capacity) -> PrefillBatch:
        pad, sequences = Padding(capacity.chunks), [chunk.sequence for chunk in chunks]
        temperatures = pad.column((s.scoring_temperature for s in sequences), 1.0)
        return PrefillBatch(
            starts=pad.column((chunk.start for chunk in chunks), 0),
            counts=pad.column((chunk.size for chunk in chunks), 0),
            scored=pad.column((s.unscored <= start + size for s, start, size in chunks), False),
            width=capacity.width,
            num_tokens=capacity.tokens,
            temperatures=temperatures if self.has_temperatures else None,
            **self._places(pad, sequences),
        )

    def decode(
        self, batch: Batch, rows: int, flags: StepFlags, drafts: Proposal | None = None
    ) -> DecodeBatch:
        """With `drafts`, each row's are cut after the last that its grammar has a mask for."""
        pad, sequences, words = Padding(rows), batch.rows, math.ceil(self.vocab_size / 32)
        drafts = drafts and drafts._replace(lengths=np.array(drafts.lengths))  # type: ignore[arg-type]
        layout = self.memory.layout
        allowed = _masks(sequences, drafts, (rows, flags.num_verified + 1, words))
        return DecodeBatch(
            lengths=pad.column((len(s.tokens) for s in sequences), 1),
            max_lengths=pad.column((s.max_length for s in sequences), 1),
            max_drafts=pad.column(
                (flags.num_drafts * s.params.speculate for s in batch.decoding), 0
            ),
            places=pad.column((self._pages_held(s) for s in sequences), 1) * layout.page_size,
            sampling=sampling_inputs(
                pad,
                sequences,
                flags.sampling,
                allowed,
                num_drafts=flags.num_verified,
                words=words,
                coupled=flags.given_drafts or flags.num_nodes > 0,
            ),
            one_token=pad.column(
                (bool(s.grammar) and not flags.given_drafts for s in sequences), False
            ),
            paused=pad.column((), False),
            drafts=drafts,
            **self._places(pad, sequences),
        )

    def _pages_held(self, sequence: Sequence) -> int:
        return min(len(sequence.pages), len(sequence.window_pages or sequence.pages))

    def _places(self, pad: Padding, sequences: list[Sequence]) -> dict[str, Any]:
        layout = self.memory.layout
        pages = math.ceil(self.memory.max_model_len / layout.page_size)
        windows = (s.window_pages for s in sequences)
        adapters = (s.adapter_number for s in sequences)
        return {
            "slots": pad.column((s.slot for s in sequences), layout.num_slots),
            "page_table": pad.table((s.pages for s in sequences), pages, 0),
            "window_table": pad.table(windows, pages, 0) if layout.window_pages else None,
            "adapters": pad.column(adapters, 0) if self.has_adapters else None,
        }


def _masks(
    sequences: list[Sequence], drafts: Any, shape: tuple[int, int, int]
) -> UInt32[np.ndarray, "rows drafts+1 words"] | None:
    if not any(sequence.grammar for sequence in sequences):
        return None
    allowed = np.full(shape, ANY)
    for row, sequence in enumerate(sequences):
        if sequence.grammar:
            tokens = drafts.tokens[row, : drafts.lengths[row]].tolist() if drafts else []
            is_tree = drafts and drafts.parents is not None
            masks = sequence.grammar.masks(
                tokens, drafts.parents[row].tolist() if is_tree else None
            )
            allowed[row, : len(masks)] = masks
            if drafts:
                drafts.lengths[row] = len(masks) - 1
    return allowed
