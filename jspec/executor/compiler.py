"""Compiles programs in the background, from shapes alone, so it can start before weights load."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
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
from jspec.executor.piecewise import Piecewise, SharedPieces
from jspec.executor.programs import Programs
from jspec.executor.state_ops import allocate, copy_slot, write_corpus, write_sequence
from jspec.plan import Plan
from jspec.plan.forms import Forms, RoundSize
from jspec.scheduler.batch import Batch, Capacity
from jspec.utils.background import Background, giving_way, release_memory

Executable = jax.stages.Compiled | Piecewise


class ProgramKey(NamedTuple):
    """All that tells one compiled program of an engine from another."""

    function: Callable[..., Any]
    capacity: Capacity = Capacity(0)
    settings: StepFlags | None = None

    @property
    def given_drafts(self) -> bool:
        return self.settings is not None and self.settings.given_drafts

    @property
    def is_tree(self) -> bool:
        return self.settings is not None and self.settings.num_nodes > 0

    @property
    def parts(self) -> tuple["ProgramKey", ...]:
        """Itself, after the program that makes its drafts, if grammars must see those."""
        split = self.function is burst and self.given_drafts
        return (self._replace(function=draft), self) if split else (self,)

    @property
    def size(self) -> RoundSize:
        width, passes = self.capacity.drafts + 1, self.settings.num_drafts if self.settings else 0
        return RoundSize(self.capacity.rows, width, passes, width if self.is_tree else 2)

    def __str__(self) -> str:
        rows, drafts, tokens, *_ = self.capacity
        sizes = {"row": rows, "node" if self.is_tree else "draft": drafts, "token": tokens}
        named = ", ".join(f"{n} {name}{'s' * (n > 1)}" for name, n in sizes.items() if n)
        return f"{self.function.__name__} ({named})"


class Compiler:
    """Programs are either started, because something will wait for them, or only wished for.

    Wishes leave half of the threads free, and those not yet started can be replaced by others.

    A deep model's program is first compiled in pieces, which is quick. It can be compiled whole
    later, and the whole then takes the place of the pieces.
    """

    def __init__(self, plan: Plan, threads: int = 1) -> None:
        self._memory, self._replicas = plan.memory, plan.config.data_parallel_size
        optional = plan.config.enable_lora, plan.settings.sampling.processed_logprobs
        self.inputs = InputBuilder(plan.memory, plan.target.vocab_size, *optional)
        self._programs = Programs(plan.target, plan.drafting.drafter, plan.place, plan.choices)
        self._forms = Forms(plan)
        self._pool, self._most_wished = Background(threads, "jspec-compile"), max(threads // 2, 1)
        self._tracing = threading.Lock()  # Python would take turns anyway, and finish none early.
        self._lock, self._wishes = threading.RLock(), list[ProgramKey]()
        self._started: dict[ProgramKey, Future[Executable]] = {}
        self._pieces: SharedPieces = weakref.WeakValueDictionary()
        self._hasty: set[ProgramKey] = set()  # All that were ever provisional.
        self.provisional: set[ProgramKey] = set()
        """Those started in pieces that would run faster whole."""
        self.wholes: dict[ProgramKey, Future[Executable]] = {}
        """Begun for provisional programs, and not yet in their place."""

    @property
    def started(self) -> dict[ProgramKey, Future[Executable]]:
        with self._lock:
            return dict(self._started)

    @property
    def done(self) -> set[ProgramKey]:
        """Those that failed count too, so that using them raises their error."""
        return {program for program, future in self.started.items() if future.done()}

    @property
    def is_idle(self) -> bool:
        return all(future.done() for future in [*self.started.values(), *self.wholes.values()])

    def start(self, program: ProgramKey, final: bool = False) -> None:
        """In the form that is ready first, or else in the `final` one, which is fastest."""
        with self._lock:
            if program in self._started:
                return
            forms, size = self._forms, program.size
            in_pieces = program.settings is not None and forms.is_deep
            if in_pieces and forms.gains_whole(size, prefills=program.capacity.tokens > 0):
                if final or forms.is_soon_whole(size):
                    in_pieces = not forms.reserve(size)
                else:
                    self.provisional.add(program)
                    self._hasty.add(program)
            compile_ = self.compile_in_pieces if in_pieces else self.compile
            future = self._started[program] = self._submit(compile_, program)
            future.add_done_callback(lambda _: self._grant_wishes())

    def start_whole(self, program: ProgramKey) -> None:
        self.provisional.remove(program)
        if self._forms.reserve(program.size):
            self.wholes[program] = self._submit(self.compile, program)

    def adopt_whole(self, program: ProgramKey) -> None:
        with self._lock:
            self._started[program] = self.wholes.pop(program)

    def wish(self, programs: Iterable[ProgramKey]) -> None:
        """The most useful first."""
        with self._lock:
            self._wishes = [program for program in programs if program not in self._started]
            self._grant_wishes()

    def result(self, program: ProgramKey) -> Executable:
        """Wait for it. One that failed is forgotten, so that it can be tried again."""
        if (future := self._started[program]).exception():
            with self._lock:
                del self._started[program]
                self.provisional.discard(program)
        return future.result()

    def error(self, program: ProgramKey) -> BaseException | None:
        """Why it, or a program that it needs, did not compile."""
        futures = (self.started.get(part) for part in program.parts)
        return next(filter(None, (f.exception() for f in futures if f and f.done())), None)

    def close(self) -> None:
        self.wish(())
        self._pool.cancel()

    def compile(self, program: ProgramKey) -> jax.stages.Compiled:
        with self._tracing, giving_way():
            lowered = self.lower(program)
        return lowered.compile()

    def compile_in_pieces(self, program: ProgramKey) -> Piecewise:
        with self._tracing, giving_way():
            lowered = self.lower_in_pieces(program)
        # Hosts have to compile the same pieces, and which are at hand depends on timing.
        return lowered.compile(self._pieces if jax.process_count() == 1 else {})

    def lower(self, program: ProgramKey) -> jax.stages.Lowered:
        (function, _, settings), memory = program, self._memory
        if function is allocate:
            tape = memory.learning and memory.learning.tape
            sizes = {"layout": memory.layout, "max_length": memory.max_model_len}
            return self._programs.lower(allocate, None, tape=tape, **sizes)
        static: dict[str, Any] = {} if settings is None else {"settings": settings}
        return self._programs.lower(function, self.state, *self.blank_inputs(program), **static)

    def lower_in_pieces(self, program: ProgramKey) -> Piecewise:
        """Haste costs little in a program that prefills, or that will be replaced."""
        (function, capacity, flags), inputs = program, self.blank_inputs(program)
        hasty = bool(capacity.tokens) or program in self._hasty
        return self._programs.lower_in_pieces(
            function, self.state, *inputs, hasty=hasty, settings=flags
        )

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
            parents = tokens[:, 1:] if settings.num_nodes else None
            given = Proposal(tokens[:, 1:], tokens[:, 0], parents=parents)
            drafts = given if settings.given_drafts else None
            inputs = build.burst(Batch([], []), capacity, settings, 0, drafts)
        return join_replicas([inputs] * self._replicas)

    @functools.cached_property
    def state(self) -> State:
        """Its shapes."""
        return self.lower(ProgramKey(allocate)).out_info[0]

    def _submit(
        self, compile_: Callable[[ProgramKey], Executable], program: ProgramKey
    ) -> Future[Executable]:
        def job() -> Executable:
            compiled = compile_(program)
            release_memory()
            return compiled

        return self._pool.submit(job)

    def _grant_wishes(self) -> None:
        with self._lock:
            while self._wishes and len(self._started) - len(self.done) < self._most_wished:
                self.start(self._wishes.pop(0))
