"""Compiles programs in the background, from shapes alone, so it can start before weights load."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jspec.decode.burst import burst, draft
from jspec.decode.prefill import catch_up
from jspec.decode.state import State, StepFlags
from jspec.drafters import Proposal
from jspec.executor.corpus import blank_update
from jspec.executor.inputs import InputBuilder, join_replicas
from jspec.executor.programs import Programs
from jspec.executor.state_ops import allocate, copy_slot, write_corpus, write_sequence
from jspec.plan import Plan
from jspec.scheduler.batch import Batch, Capacity


class ProgramKey(NamedTuple):
    """All that tells one compiled program of an engine from another."""

    function: Callable[..., Any]
    capacity: Capacity = Capacity(0)
    settings: StepFlags | None = None

    @property
    def given_drafts(self) -> bool:
        return self.settings is not None and self.settings.given_drafts

    @property
    def parts(self) -> tuple["ProgramKey", ...]:
        """Itself, after the program that makes its drafts, if grammars must see those."""
        split = self.function is burst and self.given_drafts
        return (self._replace(function=draft), self) if split else (self,)

    def __str__(self) -> str:
        rows, drafts, tokens, *_ = self.capacity
        sizes = {"row": rows, "draft": drafts, "token": tokens}
        named = ", ".join(f"{n} {name}{'s' * (n > 1)}" for name, n in sizes.items() if n)
        return f"{self.function.__name__} ({named})"


class Compiler:
    """Programs are either started, because something will wait for them, or only wished for.

    Wishes leave half of the threads free, and those not yet started can be replaced by others.
    """

    def __init__(self, plan: Plan, threads: int = 1) -> None:
        self._memory, self._replicas = plan.memory, plan.config.data_parallel_size
        self.inputs = InputBuilder(plan.memory, plan.target.vocab_size)
        self._programs = Programs(plan.target, plan.drafting.drafter, plan.place, plan.choices)
        self._pool, self._most_wished = ThreadPoolExecutor(threads, "jspec-compile"), threads // 2
        self._tracing = threading.Lock()  # Python would take turns anyway, and finish none early.
        self._lock, self._wishes = threading.RLock(), list[ProgramKey]()
        self._started: dict[ProgramKey, Future[jax.stages.Compiled]] = {}

    @property
    def started(self) -> dict[ProgramKey, Future[jax.stages.Compiled]]:
        with self._lock:
            return dict(self._started)

    @property
    def done(self) -> set[ProgramKey]:
        """Those that failed count too, so that using them raises their error."""
        return {program for program, future in self.started.items() if future.done()}

    @property
    def is_idle(self) -> bool:
        return all(future.done() for future in self.started.values())

    def start(self, program: ProgramKey) -> None:
        with self._lock:
            if program not in self._started:
                future = self._started[program] = self._pool.submit(self.compile, program)
                future.add_done_callback(lambda _: self._grant_wishes())

    def wish(self, programs: Iterable[ProgramKey]) -> None:
        """The most useful first."""
        with self._lock:
            self._wishes = [program for program in programs if program not in self._started]
            self._grant_wishes()

    def result(self, program: ProgramKey) -> jax.stages.Compiled:
        """Wait for it. One that failed is forgotten, so that it can be tried again."""
        if (future := self._started[program]).exception():
            with self._lock:
                del self._started[program]
        return future.result()

    def close(self) -> None:
        self.wish(())
        self._pool.shutdown(wait=False, cancel_futures=True)

    def compile(self, program: ProgramKey) -> jax.stages.Compiled:
        with self._tracing:
            lowered = self.lower(program)
        return lowered.compile()

    def lower(self, program: ProgramKey) -> jax.stages.Lowered:
        (function, _, settings), memory = program, self._memory
        if function is allocate:
            sizes = {"layout": memory.layout, "max_length": memory.max_model_len}
            return self._programs.lower(allocate, None, **sizes)
        static: dict[str, Any] = {} if settings is None else {"settings": settings}
        return self._programs.lower(function, self.state, *self.blank_inputs(program), **static)

    def blank_inputs(self, program: ProgramKey) -> PyTree:
        """Of the program's shapes, and all padding."""
        (function, capacity, settings), build = program, self.inputs
        inputs: tuple[Any, ...] = ()
        if function is write_sequence:
            inputs = (build.new_sequence(None),)
        elif function is copy_slot:
            inputs = np.int32(0), np.int32(self._memory.layout.num_slots)
        elif function is write_corpus:
            inputs = (blank_update(),)
        elif function is catch_up:
            inputs = (build.prefill([], capacity),)
        elif function is draft and settings is not None:
            inputs = (build.decode(Batch([], []), capacity.rows, settings),)
        elif settings is not None:
            tokens: Any = np.zeros((capacity.rows, capacity.drafts + 1), np.int32)
            drafts = Proposal(tokens[:, 1:], tokens[:, 0]) if settings.given_drafts else None
            inputs = build.burst(Batch([], []), capacity, settings, 0, drafts)
        return join_replicas([inputs] * self._replicas)

    @functools.cached_property
    def state(self) -> State:
        """Its shapes."""
        return self.lower(ProgramKey(allocate)).out_info[0]

    def _grant_wishes(self) -> None:
        # The pool takes no more work once Python has begun to exit.
        with self._lock, contextlib.suppress(RuntimeError):
            while self._wishes and len(self._started) - len(self.done) < max(self._most_wished, 1):
                self.start(self._wishes.pop(0))
