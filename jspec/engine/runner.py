"""Owns the state on the device, and runs programs over it.

Arguments and results come as one entry for each replica: each share of the requests.
"""

import contextlib
import math
import operator
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jspec.console import notice, progress
from jspec.decode.burst import burst
from jspec.decode.logprobs import Logprobs
from jspec.decode.prefill import prefill
from jspec.decode.round import Round
from jspec.decode.state import Settings, State
from jspec.engine.cluster import Cluster
from jspec.engine.corpus import Responses
from jspec.engine.interrupts import uninterrupted
from jspec.engine.packing import Packer, bucket, prediction_width, settings_for
from jspec.engine.programs import Programs, allocate, write_corpus, write_history
from jspec.engine.scheduler import Piece
from jspec.engine.sequence import Sequence
from jspec.errors import JspecError
from jspec.plan import Plan
from jspec.plan.drafters.lookup import corpus_keeper


class Runner:
    def __init__(self, plan: Plan, cluster: Cluster | None = None) -> None:
        self._memory, self._settings = plan.memory, plan.settings
        self._replicas, self._cluster = plan.config.data_parallel_size, cluster
        self._programs = Programs(plan.target, plan.drafting.drafter, plan.place)
        self._compiled: dict[Hashable, Any] = {}
        self._state: State | None = None
        keeper = corpus_keeper(plan.drafting.drafter)
        self._responses = Responses(keeper.capacity, keeper.max_responses) if keeper else None
        self.show_progress = True
        self.seconds = 0.0
        """How long the last program ran, compilation aside."""
        self.compile_seconds = 0.0

    def allocate(self) -> None:
        """Make an empty state, unless there is one."""
        if self._state is None:
            layout, length = self._memory.layout, self._memory.max_model_len
            self._run(allocate, 0, [()] * self._replicas, layout=layout, max_length=length)

    def free(self) -> None:
        self._announce("free")
        state, self._state = self._state, None
        if self._responses is not None:
            self._responses.resend()
        for leaf in jax.tree.leaves(state):
            leaf.delete()

    def start(self, sequence: Sequence, replica: int) -> None:
        """Put a sequence's tokens in its slot."""
        tokens = np.zeros(self._memory.max_model_len, np.int32)
        tokens[: len(sequence.tokens)] = sequence.tokens
        slots = np.full(self._replicas, self._memory.layout.num_slots, np.int32)
        slots[replica] = sequence.slot or 0
        self._run(write_history, 0, [(slot, tokens) for slot in slots])

    def remember(self, sequence: Sequence) -> None:
        """Add a response to the corpus, if there is one. Every replica gets it."""
        if self._responses is not None:
            self._responses.add(sequence.tokens[sequence.prompt_length :])

    def prefill(
        self, pieces: list[list[Piece]], width: int, max_pieces: int
    ) -> list[Logprobs | None]:
        wanted = any(p.sequence.prompt_logprobs is not None for own in pieces for p in own)
        settings = Settings(self._settings.kernels, logprobs=wanted)
        packer = self._packer(bucket(max(map(len, pieces)), max_pieces))
        inputs = [(packer.pieces(own),) for own in pieces]
        return self._run(prefill, packer.rows, inputs, width=width, settings=settings)

    def burst(self, sequences: list[list[Sequence]], rounds: int) -> list[Round]:
        for update in self._responses.updates() if self._responses else ():
            self._run(write_corpus, 0, [(update,)] * self._replicas)
        packer = self._packer(bucket(max(map(len, sequences)), self._memory.layout.num_slots))
        settings = self._settings_for([s for own in sequences for s in own], packer.rows)
        inputs = [(packer.burst(own, settings), np.int32(rounds)) for own in sequences]
        return self._run(burst, packer.rows, inputs, settings=settings)

    def follow(self) -> None:
        """On any host but the first: repeat that one's calls until it closes."""
        assert self._cluster is not None
        methods: dict[str, Any] = {"free": self.free, "compile": self._compile, "call": self._call}
        self.show_progress = False
        for name, *arguments in self._cluster.calls():
            methods[name](*arguments)

    def _settings_for(self, sequences: list[Sequence], rows: int) -> Settings:
        settings = settings_for(sequences, self._settings)
        if not (width := prediction_width(sequences, self._memory.max_predicted_tokens)):
            return settings
        if not (drafts := self._memory.drafts_with_predictions(rows)):
            notice(
                f"Predictions rest in batches of {rows} rows, whose drafts would need more memory "
                'than is planned. Lower max_num_seqs, or set speculative_config={"method": '
                '"suffix"} to plan for them.'
            )
            return settings
        return replace(settings, num_drafts=drafts, prediction_width=width)

    def _packer(self, rows: int) -> Packer:
        layout = self._memory.layout
        max_pages = math.ceil(self._memory.max_model_len / layout.page_size)
        return Packer(rows, layout, max_pages)

    def _run(
        self, function: Callable[..., Any], rows: int, inputs: list[Any], **static: Any
    ) -> list[Any]:
        key = (function, rows, *static.values())
        joined = (
            jax.tree.map(lambda *each: np.stack(each), *inputs) if len(inputs) > 1 else inputs[0]
        )
        if key not in self._compiled:
            self._compile(key, joined, static)
        began = time.perf_counter()
        outputs = self._call(key, joined)
        self.seconds = time.perf_counter() - began
        if len(inputs) == 1:
            return [outputs]
        return [jax.tree.map(operator.itemgetter(i), outputs) for i in range(len(inputs))]

    def _compile(self, key: tuple[Any, ...], inputs: PyTree, static: dict[str, Any]) -> None:
        self._announce("compile", key, inputs, static)
        began, (function, rows, *_) = time.perf_counter(), key
        name = f"Compiling {function.__name__} ({rows} row{'s' * (rows > 1)})"
        with progress(name, show=self.show_progress and rows > 0, total=2) as bar:
            lowered = self._programs.lower(function, self._state, *inputs, **static)
            bar.update()
            self._compiled[key] = lowered.compile()
            bar.update()
        self.compile_seconds += time.perf_counter() - began

    def _call(self, key: Hashable, inputs: PyTree) -> PyTree:
        try:
            # A host that stopped between these two would leave the others in a collective.
            with uninterrupted() if self._cluster else contextlib.nullcontext():
                self._announce("call", key, inputs)
                self._state, outputs = self._compiled[key](
                    self._programs.weights, self._state, *inputs
                )
            return jax.device_get(outputs)
        except jax.errors.JaxRuntimeError as error:
            if self._cluster is None:
                raise
            raise JspecError(
                f"A program failed across hosts, most likely because one of them ended "
                f"({str(error)[:200]}). Start them all again."
            ) from error

    def _announce(self, *call: Any) -> None:
        if self._cluster is not None:
            with uninterrupted():
                self._cluster.announce(*call)
