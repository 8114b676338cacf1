"""Compiles programs side by side, from shapes alone, so it can start before weights have loaded."""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jspec.decode.burst import burst, draft
from jspec.decode.state import State, StepFlags
from jspec.executor.corpus import blank_update
from jspec.executor.inputs import InputBuilder, join_replicas
from jspec.executor.programs import Programs
from jspec.executor.state_ops import allocate, copy_slot, write_corpus, write_history
from jspec.plan import Plan


class ProgramKey(NamedTuple):
    """All that tells one compiled program of an engine from another."""

    function: Callable[..., Any]
    rows: int = 0
    settings: StepFlags | None = None

    @property
    def drafting(self) -> "ProgramKey | None":
        """What has to run before this burst, if grammars must see its drafts."""
        guided = self.settings and self.settings.sampling.mask_words and self.settings.num_drafts
        return self._replace(function=draft) if guided else None


class Compiler:
    def __init__(self, plan: Plan, threads: int = 1) -> None:
        self._memory, self._replicas = plan.memory, plan.config.data_parallel_size
        self._programs = Programs(plan.target, plan.drafting.drafter, plan.place, plan.choices)
        self._pool = ThreadPoolExecutor(threads, "jspec-compile")
        self._tracing = threading.Lock()  # Python would take turns anyway, and finish none early.
        self._seconds: dict[Callable[..., Any], float] = {}
        self.started: dict[ProgramKey, Future[jax.stages.Compiled]] = {}

    def start(self, program: ProgramKey) -> None:
        self.started[program] = self._pool.submit(self.compile, program)

    def result(self, program: ProgramKey) -> jax.stages.Compiled:
        """Wait for it. One that failed is forgotten, so that it can be tried again."""
        if self.started[program].exception():
            return self.started.pop(program).result()
        return self.started[program].result()

    def price(self, program: ProgramKey) -> float:
        """Seconds to compile it, going by the last of its kind, which the disk may have had."""
        return 0.0 if program in self.started else self._seconds.get(program.function, np.inf)

    @property
    def is_idle(self) -> bool:
        return all(future.done() for future in self.started.values())

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def compile(self, program: ProgramKey) -> jax.stages.Compiled:
        with self._tracing:
            began = time.perf_counter()
            lowered = self.lower(program)
        compiled = lowered.compile()
        self._seconds[program.function] = time.perf_counter() - began
        return compiled

    def blank_inputs(self, program: ProgramKey) -> PyTree:
        """Of the program's shapes, and all padding."""
        (function, rows, settings), memory = program, self._memory
        inputs: tuple[Any, ...] = ()
        if function is write_history:
            inputs = np.int32(memory.layout.num_slots), np.zeros(memory.max_model_len, np.int32)
        elif function is copy_slot:
            inputs = np.int32(0), np.int32(memory.layout.num_slots)
        elif function is write_corpus:
            inputs = (blank_update(),)
        elif function is draft and settings is not None:
            inputs = (InputBuilder.of(rows, memory).draft([], settings),)
        elif settings is not None:
            packer = InputBuilder.of(rows, memory)
            is_burst = function is burst
            inputs = (packer.burst([], settings), np.int32(0)) if is_burst else (packer.pieces([]),)
        return join_replicas([inputs] * self._replicas)

    @functools.cached_property
    def state(self) -> State:
        """Its shapes."""
        return self.lower(ProgramKey(allocate)).out_info[0]

    def lower(self, program: ProgramKey) -> jax.stages.Lowered:
        (function, _, settings), memory = program, self._memory
        if function is allocate:
            sizes = {"layout": memory.layout, "max_length": memory.max_model_len}
            return self._programs.lower(allocate, None, **sizes)
        static: dict[str, Any] = {} if settings is None else {"settings": settings}
        if settings is not None and function not in (burst, draft):
            static["width"] = memory.chunk_width
        return self._programs.lower(function, self.state, *self.blank_inputs(program), **static)
