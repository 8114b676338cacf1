"""Owns the state on the device, and runs programs over it."""

import math
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jspec.console import progress
from jspec.decode.burst import burst
from jspec.decode.logprobs import Logprobs
from jspec.decode.prefill import prefill
from jspec.decode.round import Round
from jspec.decode.state import Settings, State
from jspec.engine.packing import Packer, bucket, settings_for
from jspec.engine.programs import Programs, allocate, write_history
from jspec.engine.scheduler import Piece
from jspec.engine.sequence import Sequence
from jspec.plan import Plan


class Runner:
    def __init__(self, plan: Plan) -> None:
        self._memory, self._settings = plan.memory, plan.settings
        self._programs = Programs(plan.target, plan.drafting.drafter, plan.place)
        self._compiled: dict[Hashable, Any] = {}
        self._state: State | None = None
        self.show_progress = True
        self.seconds = 0.0
        """How long the last program ran, compilation aside."""
        self.compile_seconds = 0.0

    def allocate(self) -> None:
        """Make an empty state, unless there is one."""
        if self._state is None:
            layout, length = self._memory.layout, self._memory.max_model_len
            self._run(allocate, 0, layout=layout, max_length=length)

    def free(self) -> None:
        state, self._state = self._state, None
        for leaf in jax.tree.leaves(state):
            leaf.delete()

    def start(self, sequence: Sequence) -> None:
        """Put a sequence's tokens in its slot."""
        assert self._state is not None
        tokens = np.zeros(self._memory.max_model_len, np.int32)
        tokens[: len(sequence.tokens)] = sequence.tokens
        history = write_history(self._state.history, np.int32(sequence.slot or 0), tokens)
        self._state = self._state._replace(history=history)

    def prefill(self, pieces: list[Piece], width: int, max_pieces: int) -> Logprobs | None:
        wanted = any(piece.sequence.prompt_logprobs is not None for piece in pieces)
        settings = Settings(self._settings.kernels, logprobs=wanted)
        packer = self._packer(bucket(len(pieces), max_pieces))
        logprobs: Logprobs | None = self._run(
            prefill, packer.rows, packer.pieces(pieces), width=width, settings=settings
        )
        return logprobs

    def burst(self, sequences: list[Sequence], rounds: int) -> Round:
        settings = settings_for(sequences, self._settings)
        packer = self._packer(bucket(len(sequences), self._memory.layout.num_slots))
        rows = packer.burst(sequences, settings)
        outputs: Round = self._run(burst, packer.rows, rows, np.int32(rounds), settings=settings)
        return outputs

    def _packer(self, rows: int) -> Packer:
        layout = self._memory.layout
        max_pages = math.ceil(self._memory.max_model_len / layout.page_size)
        return Packer(rows, layout, max_pages)

    def _run(self, function: Callable[..., Any], rows: int, *inputs: PyTree, **static: Any) -> Any:
        key = (function, rows, *static.values())
        if key not in self._compiled:
            began = time.perf_counter()
            name = f"Compiling {function.__name__} ({rows} row{'s' * (rows > 1)})"
            with progress(name, show=self.show_progress and rows > 0, total=2) as bar:
                lowered = self._programs.lower(function, self._state, *inputs, **static)
                bar.update()
                self._compiled[key] = lowered.compile()
                bar.update()
            self.compile_seconds += time.perf_counter() - began
        began = time.perf_counter()
        self._state, outputs = self._compiled[key](self._programs.weights, self._state, *inputs)
        outputs = jax.device_get(outputs)
        self.seconds = time.perf_counter() - began
        return outputs
