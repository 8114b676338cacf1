"""The engine's step: schedule, run, record."""

import itertools
import threading
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from jspec.decode.burst import MAX_ROUNDS
from jspec.decode.prefill import catch_up, prefill
from jspec.decode.round import Round
from jspec.engine.acceptance_monitor import AcceptanceMonitor
from jspec.engine.buckets import Buckets, BurstShape
from jspec.engine.draft_control import Choice
from jspec.engine.output_processor import OutputProcessor
from jspec.executor.runner import Runner
from jspec.plan import Plan
from jspec.scheduler.scheduler import Scheduler
from jspec.scheduler.sequence import Sequence
from jspec.utils.interrupts import uninterrupted

# How long a burst should take, in seconds. Nothing reaches the host while one runs.
_AWAITED_BURST = 0.05
_QUIET_BURST = 0.25

Batches = list[list[Sequence]]


class PendingBurst(NamedTuple):
    """A burst that has been launched, and whose tokens have not been read."""

    batches: Batches
    burst: BurstShape
    rounds: int
    catching_up: float
    """The seconds that the drafter took to get ready for it."""
    result: Future[tuple[list[Round], float]]

    @property
    def sequences(self) -> list[Sequence]:
        return list(itertools.chain(*self.batches))


class Stepper:
    """Each replica of a data-parallel mesh has its own scheduler, and they all step together."""

    def __init__(self, plan: Plan, runner: Runner, shapes: Buckets) -> None:
        self.plan, self.runner, self._shapes = plan, runner, shapes
        memory, drafts = plan.memory, plan.settings.num_drafts
        self.schedulers = [
            Scheduler(
                memory.layout,
                memory.max_prefill_tokens,
                drafts,
                memory.window,
                memory.predicted_drafts,
                memory.chunk_width,
                plan.reuse,
            )
            for _ in range(plan.config.data_parallel_size)
        ]
        self._watch = AcceptanceMonitor(plan)
        self._outputs = OutputProcessor(plan.text.tokenizer, self._watch)
        self._flight: PendingBurst | None = None
        self.max_rounds, self.overlap = MAX_ROUNDS, True
        self.expects_arrivals = False
        """A request may come at any moment, and would have to wait for the bursts in flight."""
        self.results_lock = threading.Lock()
        """Held while tokens are added to sequences, so that other threads can read them whole."""

    def step(self) -> None:
        with uninterrupted():
            self.free_finished()
        if (flight := self._flight or self._schedule()) is not None:
            self._flight = self._launch_behind(flight)
            self._record(flight)

    def free_finished(self) -> None:
        """Programs run in order, so a slot or page can change hands while a burst still uses it."""
        for scheduler in self.schedulers:
            scheduler.free_finished()
        if self._flight is not None and all(s.finished for s in self._flight.sequences):
            self._flight = None

    def start_over(self) -> None:
        """Drop the device state, which may be ahead of the host's or lost to a failed program."""
        with uninterrupted():
            self._flight = None
            self.runner.free()
            for scheduler in self.schedulers:
                scheduler.start_over()

    def _schedule(self) -> PendingBurst | None:
        """With the device idle: admit, prefill, and launch a burst unless prompts remain."""
        schedulers, runner = self.schedulers, self.runner
        with uninterrupted():
            admitted = [scheduler.admit() for scheduler in schedulers]
        if not (running := self._running()):
            return None
        runner.allocate()
        for replica, sequences in enumerate(admitted):
            for sequence in sequences:
                runner.start(sequence, replica)
        self._copy_slots()
        if any(admitted):  # It compiles while they are prefilled.
            runner.prepare([self._shapes.for_burst([s.running for s in schedulers]).program])

        self._prefill()
        # Prompts go first, so that bursts run on full batches. Only streams cannot wait for that.
        prefilling = not all(s.prefilled for s in running) or any(s.can_admit() for s in schedulers)
        if prefilling and not any(s.streamed and s.prefilled for s in running):
            return None
        burst = self._shapes.for_burst([[s for s in r.running if s.prefilled] for r in schedulers])
        wanted = 1 if prefilling else self._burst_length(burst.choice)
        with uninterrupted():
            batches, rounds = zip(*(s.reserve_burst(wanted) for s in schedulers), strict=True)
        if not any(batches):
            return None
        catching_up = (
            self._catch_up() if burst.choice.drafts and self.plan.settings.deferred_prefill else 0
        )
        return self._launch(list(batches), burst, min(rounds), catching_up)

    def _prefill(self) -> None:
        if not (count := max(scheduler.count_chunks() for scheduler in self.schedulers)):
            return
        wanted = any(s.prompt_logprobs is not None and not s.prefilled for s in self._running())
        shape = self._shapes.for_pass(prefill, count, wanted)
        with uninterrupted():
            pieces = [scheduler.next_chunks(shape.program.rows) for scheduler in self.schedulers]
        logprobs, seconds = self.runner.run_pass(shape.program, pieces)
        self._shapes.record(shape, seconds)
        with uninterrupted():
            for done in zip(pieces, logprobs, strict=True):
                self._outputs.prefill(*done)
            for scheduler in self.schedulers:
                scheduler.make_snapshots()
        self._copy_slots()

    def _copy_slots(self) -> None:
        for replica, scheduler in enumerate(self.schedulers):
            for source, slot in scheduler.copies:
                self.runner.copy_slot(source, slot, replica)
            scheduler.copies.clear()

    def _catch_up(self) -> float:
        """Show a lagging drafter the tokens that it has missed. Returns the seconds it took."""
        total, missed = 0.0, [s.missed_chunks() for s in self.schedulers]
        while any(missed):
            shape = self._shapes.for_pass(catch_up, max(map(len, missed)))
            rows = shape.program.rows
            _, seconds = self.runner.run_pass(shape.program, [own[:rows] for own in missed])
            self._shapes.record(shape, seconds)
            for sequence, start, size in itertools.chain(*(own[:rows] for own in missed)):
                sequence.observed = start + size
            total, missed = total + seconds, [own[rows:] for own in missed]
        return total

    def _launch_behind(self, flight: PendingBurst) -> PendingBurst | None:
        """The next burst, if it can be queued without knowing how this one ends.

        On a CPU that gains nothing beside a slow round, and a cancelled request would waste one.
        """
        schedulers, running, last = self.schedulers, self._running(), flight.burst.choice
        is_slow = (
            self.plan.hardware.platform == "cpu" and (last.round_seconds or 0) > _AWAITED_BURST
        )
        if not self.overlap or is_slow or last.probe_rounds or last.round_seconds is None:
            return None
        if any(s.grammar for s in running):
            return None
        if any(s.can_admit() for s in schedulers) or not all(s.prefilled for s in running):
            return None
        if all(len(s.tokens) + flight.rounds >= s.max_length for s in running):
            return None
        batches = [list(scheduler.running) for scheduler in schedulers]
        burst = self._shapes.for_burst(batches)
        wakes = self.plan.settings.deferred_prefill and burst.choice.drafts and not last.drafts
        if wakes or burst.choice.probe_rounds or burst.program not in self.runner.ready:
            return None
        rounds = self._burst_length(burst.choice)
        with uninterrupted():
            if not all(scheduler.reserve_ahead(rounds) for scheduler in schedulers):
                return None
        return self._launch(batches, burst, rounds, 0)

    def _launch(
        self, batches: Batches, burst: BurstShape, rounds: int, waited: float
    ) -> PendingBurst:
        result = self.runner.launch(burst.program, batches, rounds)
        flight = PendingBurst(batches, burst, rounds, waited, result)
        for sequence in flight.sequences:
            sequence.ahead += self._most_tokens(flight, sequence)
        return flight

    def _most_tokens(self, flight: PendingBurst, sequence: Sequence) -> int:
        drafts = min(flight.burst.choice.drafts, self.schedulers[0].most_drafts(sequence))
        return flight.rounds * (drafts + 1)

    def _record(self, flight: PendingBurst) -> None:
        (outputs, seconds), (shape, choice, control) = flight.result.result(), flight.burst
        replies = list(zip(flight.batches, outputs, strict=True))
        counts = np.hstack([output.counts[:, : len(batch)] for batch, output in replies])
        # Near its limit a sequence has no room for drafts, which is no fault of the drafter's.
        room = [s.params.speculate * (s.max_length - len(s.tokens)) for s in flight.sequences]
        judged = (counts > 0) & (room - counts.cumsum(0) + counts > choice.drafts)
        control.record(shape.program.rows, choice, counts, judged, seconds, flight.catching_up)
        self._shapes.record(shape, seconds)
        if choice.shares and not choice.drafts:
            self._watch.rest()

        with uninterrupted(), self.results_lock:
            unfinished = [sequence for sequence in flight.sequences if not sequence.finished]
            for batch, output in replies:
                self._outputs.burst(batch, output)
            for sequence in unfinished:
                sequence.ahead -= self._most_tokens(flight, sequence)
                if choice.drafts and sequence.params.speculate:
                    sequence.observed = sequence.num_computed_tokens - 1
                if sequence.finish_reason in ("stop", "length"):
                    self.runner.remember(sequence)

    def _running(self) -> list[Sequence]:
        return [sequence for scheduler in self.schedulers for sequence in scheduler.running]

    def _burst_length(self, choice: Choice) -> int:
        """Short if the host is awaited: by a stream, the queue, a stop string or a grammar."""
        running = self._running()
        queued = self.expects_arrivals or any(s.waiting for s in self.schedulers)
        unanswered = any(s.streamed and not (s.generated or s.ahead) for s in running)
        if unanswered or any(s.grammar for s in running) or choice.round_seconds is None:
            return 1
        awaited = queued or any(s.streamed or s.params.stop for s in running)
        rounds = (_AWAITED_BURST if awaited else _QUIET_BURST) / choice.round_seconds
        return min(max(int(rounds), 1), choice.probe_rounds or MAX_ROUNDS, self.max_rounds)
