"""Owns the weights and the state on the device, and runs programs over them.

Arguments and results come as one entry for each replica: each share of the requests.
"""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jspec.decode.burst import BurstOutput, burst
from jspec.decode.state import State
from jspec.decode.tape import Tape
from jspec.executor.blanks import Blanks
from jspec.executor.cluster import Cluster
from jspec.executor.compiler import Compiler, Executable, ProgramKey
from jspec.executor.corpus import HostCorpus
from jspec.executor.inputs import join_replicas, split_replicas
from jspec.executor.sampling_inputs import wants_logprobs
from jspec.executor.state_ops import allocate, copy_slot, write_corpus, write_sequence
from jspec.executor.weights import DeviceWeights
from jspec.methods.lookup import corpus_keeper
from jspec.models import Model
from jspec.plan import Plan
from jspec.scheduler.batch import Batch, PrefillChunk
from jspec.scheduler.sequence import Sequence
from jspec.utils.console import notice, progress
from jspec.utils.errors import JspecError
from jspec.utils.interrupts import uninterrupted

_MOST_THREADS = 8
# Seconds for which a program runs in pieces before it is compiled whole. On a CPU that takes a core
# from decoding, which a brief use would never win back.
_TRIAL_ON_CPU = 30


class Runner:
    """It can compile at once, and run once its weights have loaded."""

    def __init__(
        self, plan: Plan, cluster: Cluster | None = None, lent: Model | None = None
    ) -> None:
        self._plan, self._memory = plan, plan.memory
        self._replicas, self._cluster = plan.config.data_parallel_size, cluster
        # Hosts tune kernels together, so they have to compile in the same order.
        self.compiler = Compiler(plan, 1 if cluster else min(os.cpu_count() or 1, _MOST_THREADS))
        self.ready: dict[ProgramKey, Executable] = {}
        self.weights = DeviceWeights(plan, lent)
        self._state: State | None = None
        self._blanks = Blanks(plan.place.split.sharding())
        self._reader = ThreadPoolExecutor(1, "jspec-read")
        self._last_read = 0.0
        self._trial = _TRIAL_ON_CPU if plan.hardware.platform == "cpu" else 0
        self._seconds_run: dict[ProgramKey, float] = defaultdict(float)
        self.forget_responses()
        self.state_ops = [ProgramKey(allocate), ProgramKey(write_sequence)]
        """The small programs that every request needs."""
        self.state_ops += [ProgramKey(write_corpus)] * (self._responses is not None)
        self.state_ops += [ProgramKey(copy_slot)] * (plan.reuse == "snapshots")
        self.clock = time.perf_counter
        self.show_progress = True
        self.waits = False
        """Run each program in its fastest form from the first call, however long that takes."""
        self.compile_seconds = 0.0
        """Spent waiting for the compiler."""

    def prepare(self, programs: Iterable[ProgramKey]) -> None:
        """Start compiling, and do not wait."""
        for program in programs:
            if program not in self.compiler.started:
                self._tell_compilers("start", program, self.waits)
            elif self.waits and program in self.compiler.provisional:
                self._tell_compilers("start_whole", program)

    def wish(self, programs: list[ProgramKey]) -> None:
        """Compile these when there is time, the most useful first."""
        if self._cluster is None:
            self.compiler.wish(programs)
        elif self.compiler.is_idle:  # The other hosts have to be told, which only this thread may.
            started = self.compiler.started
            self.prepare([program for program in programs if program not in started][:1])

    def make_ready(self, program: ProgramKey, *, rehearse: bool = False) -> None:
        """A first call is slow, so a burst, which is timed, is always rehearsed on padding."""
        self._move_to_whole(program)
        if program in self.ready:
            return
        self.prepare([program])
        began, is_large = time.perf_counter(), program.settings is not None
        show = self.show_progress and is_large and program not in self.compiler.done
        with progress(f"Compiling {program}", show=show, bar_format="{desc}"):
            self.ready[program] = self.compiler.result(program)
        self.compile_seconds += time.perf_counter() - began
        if program.function is burst or (rehearse and is_large):
            self._call(program, self.compiler.blank_inputs(program))
            self.wait()

    def allocate(self) -> None:
        """Make an empty state, unless there is one."""
        if self._state is None:
            self._run(ProgramKey(allocate), [()] * self._replicas)

    def free(self) -> None:
        self._announce("free")
        if self._cluster is not None:  # No host may leave while another needs it for a collective.
            with contextlib.suppress(JspecError):
                self.wait()
        state, self._state = self._state, None
        self._blanks.clear()
        if self._responses is not None:
            self._responses.resend()
        for leaf in jax.tree.leaves(state):
            leaf.delete()

    def close(self) -> None:
        self.compiler.close()
        self._reader.shutdown()

    @property
    def tape(self) -> Tape:
        assert self._state is not None and self._state.tape is not None
        return self._state.tape

    @tape.setter
    def tape(self, tape: Tape) -> None:
        assert self._state is not None
        self._state = self._state._replace(tape=tape)

    def start(self, sequence: Sequence, replica: int) -> None:
        """Put a sequence's tokens in its slot."""
        each = (sequence if own == replica else None for own in range(self._replicas))
        self._run(
            ProgramKey(write_sequence), [(self.compiler.inputs.new_sequence(s),) for s in each]
        )

    def copy_slot(self, source: int, slot: int, replica: int) -> None:
        slots = self._only_in(replica, slot)
        self._run(ProgramKey(copy_slot), [(np.int32(source), slot) for slot in slots])

    def forget_responses(self) -> None:
        keeper = corpus_keeper(self._plan.drafting.drafter)
        self._responses = HostCorpus(keeper.capacity, keeper.max_responses) if keeper else None

    def remember(self, sequence: Sequence) -> None:
        """Add a response to the corpus, if there is one. Every replica gets it."""
        if self._responses is not None and not sequence.cache_salt:  # The corpus is everyone's.
            self._responses.add(sequence.tokens[sequence.prompt_length :])

    def catch_up(self, program: ProgramKey, chunks: list[list[PrefillChunk]]) -> float:
        """Show tokens to a drafter with deferred prefill. Returns the seconds that it took."""
        self.make_ready(program)
        build, began = self.compiler.inputs, self.clock()
        outputs = self._run(program, [(build.prefill(own, program.capacity),) for own in chunks])
        self.wait()
        return self._read(program, outputs, began)[1]

    def launch(
        self, program: ProgramKey, batches: list[Batch], rounds: int
    ) -> Future[tuple[list[BurstOutput], float]]:
        """Queue a burst. A thread awaits it, so its time is right however late it is collected."""
        (_, capacity, flags), build = program, self.compiler.inputs
        assert flags is not None
        for update in self._responses.updates() if self._responses else ():
            self._run(ProgramKey(write_corpus), [(update,)] * self._replicas)
        for part in program.parts:
            self.make_ready(part)
        began, drafts = self.clock(), list[Any]([None] * self._replicas)
        if flags.given_drafts:
            rows = [(build.decode(batch, capacity.rows, flags),) for batch in batches]
            outputs = self._run(program.parts[0], rows)
            with self._across_hosts():
                drafts = split_replicas(jax.device_get(outputs), self._replicas)
        inputs = [
            build.burst(batch, capacity, flags, rounds, proposed)
            for batch, proposed in zip(batches, drafts, strict=True)
        ]
        outputs = self._run(program, inputs)
        if not any(wants_logprobs(batch.rows) for batch in batches):
            outputs = outputs._replace(rounds=outputs.rounds._replace(logprobs=None))
        return self._reader.submit(self._read, program, outputs, began)

    def follow(self) -> None:
        """On any host but the first: repeat that one's calls until it closes."""
        assert self._cluster is not None
        methods: dict[str, Any] = {"free": self.free, "call": self._call}
        methods |= {n: getattr(self.compiler, n) for n in ("start", "start_whole", "adopt_whole")}
        previous = None
        for name, *arguments in self._cluster.calls():
            outputs = methods[name](*arguments)
            with self._across_hosts():
                jax.block_until_ready(previous)  # One behind, as the first host is.
            previous = outputs

    def _move_to_whole(self, program: ProgramKey) -> None:
        """A program that is in use is compiled whole, once the compiler has nothing else to do."""
        compiler, is_used = self.compiler, self._seconds_run[program] > self._trial
        if program in compiler.provisional and (self.waits or (is_used and compiler.is_idle)):
            self._tell_compilers("start_whole", program)
        if (whole := compiler.wholes.get(program)) is None:
            return
        if whole.done() and (error := whole.exception()):
            notice(f"{program} stays in pieces, since it could not be compiled whole: {error}")
        elif whole.done() or self.waits:
            self._tell_compilers("adopt_whole", program)
            self.ready.pop(program, None)

    def _tell_compilers(self, method: str, *arguments: Any) -> None:
        """Every host has to run a program in the same form."""
        with uninterrupted():
            self._announce(method, *arguments)
            getattr(self.compiler, method)(*arguments)

    def _only_in(self, replica: int, slot: int) -> list[np.int32]:
        """The other replicas get a slot past the end, to which writes are dropped."""
        nowhere = self._memory.layout.num_slots
        return [np.int32(slot if own == replica else nowhere) for own in range(self._replicas)]

    def _run(self, program: ProgramKey, inputs: list[Any]) -> PyTree:
        self.make_ready(program)
        return self._call(program, join_replicas(inputs))

    def _call(self, program: ProgramKey, inputs: PyTree) -> PyTree:
        compiled = self.compiler.result(program)
        # A host that stopped between these two would leave the others in a collective.
        with self._across_hosts(), uninterrupted() if self._cluster else contextlib.nullcontext():
            self._announce("call", program, inputs)
            arguments = self.weights.arrays, self._state, *self._blanks.fill(inputs)
            self._state, outputs = compiled(*arguments)
        return outputs

    def wait(self) -> None:
        if not any(leaf.is_deleted() for leaf in jax.tree.leaves(self._state)):
            with self._across_hosts():
                jax.block_until_ready(self._state)  # A program in pieces ends each part in turn.

    def _read(self, program: ProgramKey, outputs: PyTree, began: float) -> tuple[list[Any], float]:
        """A program that was queued began when the one before it ended."""
        with self._across_hosts():
            outputs = jax.device_get(outputs)
        began, self._last_read = max(began, self._last_read), self.clock()
        seconds = max(self._last_read - began, 1e-6)
        for part in program.parts:
            self._seconds_run[part] += seconds
        return split_replicas(outputs, self._replicas), seconds

    @contextlib.contextmanager
    def _across_hosts(self) -> Iterator[None]:
        try:
            yield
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
