"""The engine's step: schedule, run, record."""

import functools
import itertools
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from jspec.decode.burst import MAX_ROUNDS, BurstOutput
from jspec.engine.acceptance_monitor import AcceptanceMonitor
from jspec.engine.dispatch import Dispatch, Dispatcher, Work
from jspec.engine.output_processor import OutputProcessor
from jspec.executor.compiler import ProgramKey
from jspec.executor.runner import Runner
from jspec.learning.learner import Learner
from jspec.loader.adapters import Adapter
from jspec.plan import Plan
from jspec.scheduler.batch import Batch, Capacity, PrefillChunk, cut
from jspec.scheduler.scheduler import Scheduler
from jspec.scheduler.sequence import Sequence
from jspec.utils.interrupts import uninterrupted

# How long a burst should take, in seconds. Nothing reaches the host while one runs.
_QUIET_BURST, _AWAITED_BURST, _GRAMMAR_BURST = 0.25, 0.05, 0.01
_MASK_WAIT = 0.003  # Most masks take less, and a row that has none misses a burst.


class PendingBurst(NamedTuple):
    """It has been launched, and its tokens have not been read."""

    batches: list[Batch]
    dispatch: Dispatch
    rounds: int
    catching_up: float
    """The seconds that the drafter took to get ready for it."""
    result: futures.Future[tuple[list[BurstOutput], float]]

    @property
    def decoding(self) -> list[Sequence]:
        return [sequence for batch in self.batches for sequence in batch.decoding]

    @property
    def prefills(self) -> bool:
        return any(batch.chunks for batch in self.batches)


class Stepper:
    """Each replica of a data-parallel mesh has its own scheduler, and they all step together."""

    def __init__(self, plan: Plan, runner: Runner, dispatcher: Dispatcher) -> None:
        self.plan, self.runner, self._dispatcher = plan, runner, dispatcher
        memory, drafts = plan.memory, plan.settings.num_drafts
        self.schedulers = [
            Scheduler(
                memory.layout,
                memory.max_prefill_tokens,
                drafts,
                memory.window,
                memory.predicted_drafts,
                plan.reuse,
                plan.drafting.drafter.lookahead,
            )
            for _ in range(plan.config.data_parallel_size)
        ]
        for scheduler in self.schedulers if plan.config.enable_lora else ():
            scheduler.has_room_for = functools.partial(
                _has_room, self.schedulers, plan.config.max_loras
            )
        self.learner = memory.learning and Learner(plan, runner, self.schedulers)
        self._monitor = AcceptanceMonitor(plan)
        self._outputs = OutputProcessor(plan.text.tokenizer, self._monitor)
        self._pending: PendingBurst | None = None
        self._round_seconds: dict[ProgramKey, float] = {}
        self._is_slow = False
        """Rounds on this CPU take so long that the host's share of the time is negligible."""
        self.max_rounds, self.overlap = MAX_ROUNDS, True
        self.expects_arrivals = False
        """A request may come at any moment, and would have to wait for the bursts in flight."""
        self.results_lock = threading.Lock()
        """Held while tokens are added to sequences, so that other threads can read them whole."""

    def step(self) -> None:
        with uninterrupted():
            self.free_finished()
        if self.learner and self._pending is None:
            self.learner.learn()
        if (pending := self._pending or self._schedule()) is not None:
            pauses = self.learner and self.learner.is_due
            self._pending = None if pauses else self._launch_behind(pending)
            self._record(pending)

    def free_finished(self) -> None:
        """Programs run in order, so a slot or page can change hands while a burst still uses it."""
        for scheduler in self.schedulers:
            scheduler.free_finished()
        if self._pending is not None and all(s.finished for s in self._pending.decoding):
            self._pending = None

    def start_over(self) -> None:
        """Drop the device state, which may be ahead of the host's or lost to a failed program."""
        with uninterrupted():
            self._pending = None
            self.runner.free()
            for scheduler in self.schedulers:
                scheduler.start_over()
            if self.learner:
                self.learner.forget_states()

    def _schedule(self) -> PendingBurst | None:
        """With the device idle: admit, and launch a burst that also prefills if prompts remain."""
        self._admit()
        if not ((work := self._work()).size or work.prefills):
            self._await_masks(self._running(), _AWAITED_BURST, futures.FIRST_COMPLETED)
            return None
        dispatch = self._dispatch(work)
        capacity = dispatch.program.capacity
        wanted = 1 if dispatch.program.given_drafts else self._burst_length(dispatch)
        with uninterrupted():
            pairs = zip(self.schedulers, work.decoding, strict=True)
            batches, rounds = zip(*(s.schedule(d, capacity, wanted) for s, d in pairs), strict=True)
        if not any(map(any, batches)):
            return None
        catching_up = self._catch_up(batches, dispatch.wishes) if capacity.drafts else 0
        return self._launch(list(batches), dispatch, min(rounds), catching_up)

    def _launch_behind(self, pending: PendingBurst) -> PendingBurst | None:
        """The next burst, if it can be queued without knowing how this one ends.

        On a CPU that gains nothing beside a slow round, and a cancelled request would waste one.
        """
        last, last_choice, *_ = pending.dispatch
        if not self.overlap or self._is_slow or last not in self._round_seconds:
            return None
        if pending.prefills or last.given_drafts or last_choice.probe_rounds:
            return None
        if any(s.can_admit() for s in self.schedulers) or (work := self._work()).prefills:
            return None
        decoding = list(itertools.chain(*work.decoding))
        if all(len(s.tokens) + min(s.ahead, pending.rounds) >= s.max_length for s in decoding):
            return None
        program, choice, *_ = dispatch = self._dispatch(work)
        wakes = choice.drafts and (not last_choice.drafts or any(s.drafter_lags for s in decoding))
        if wakes and self.plan.settings.deferred_prefill:
            return None
        if choice.probe_rounds or program.given_drafts or program not in self.runner.ready:
            return None
        rounds, batches = self._burst_length(dispatch), []
        with uninterrupted():
            for scheduler, own in zip(self.schedulers, work.decoding, strict=True):
                batches.append(Batch(scheduler.most_overdue(own, program.capacity), []))
                if not scheduler.reserve_ahead(batches[-1].decoding, rounds):
                    return None
        return self._launch(batches, dispatch, rounds, 0)

    def _admit(self) -> None:
        with uninterrupted():
            admitted = [scheduler.admit() for scheduler in self.schedulers]
        if any(admitted):
            self.runner.allocate()
            self._place_adapters()
        for replica, sequences in enumerate(admitted):
            for sequence in sequences:
                self.runner.start(sequence, replica)
        self._copy_slots()

    def _place_adapters(self) -> None:
        if needed := _adapters_in_use(self.schedulers):
            with uninterrupted():
                held = self.runner.weights.hold_adapters(needed)
            for sequence in self._running():
                if sequence.adapter:
                    sequence.adapter_number = held.index(sequence.adapter) + 1

    def _work(self) -> Work:
        """Waiting on grammars in every round is chosen only where it costs the others little."""
        running, schedulers = self._running(), self.schedulers
        grammars = sum(sequence.grammar is not None for sequence in running)
        return Work(
            [scheduler.running for scheduler in schedulers],
            [scheduler.decoding() for scheduler in schedulers],
            [list(s.lacking(len(s.running)).values()) for s in schedulers],
            lockstep=grammars > (0 if self._is_slow else len(running) / 2),
        )

    def _dispatch(self, work: Work) -> Dispatch:
        dispatch = self._dispatcher.choose(work)
        self.runner.prepare(dispatch.program.parts)
        self.runner.wish(dispatch.wishes)
        return dispatch

    def _copy_slots(self) -> None:
        for replica, scheduler in enumerate(self.schedulers):
            for source, slot in scheduler.copies:
                self.runner.copy_slot(source, slot, replica)
            scheduler.copies.clear()

    def _catch_up(self, batches: tuple[Batch, ...], wishes: list[ProgramKey]) -> float:
        """Show a drafter with deferred prefill what it has missed. Returns the seconds it took."""
        if not self.plan.settings.deferred_prefill:
            return 0.0
        pairs, seconds = list(zip(self.schedulers, batches, strict=True)), 0.0
        while any(missed := [scheduler.missed(batch.decoding) for scheduler, batch in pairs]):
            program, better = self._dispatcher.catch_up([list(own.values()) for own in missed])
            self.runner.wish([*wishes, *better])
            chunks = [_first_chunks(own, program.capacity) for own in missed]
            seconds += self.runner.catch_up(program, chunks)
            for sequence, start, size in itertools.chain(*chunks):
                sequence.observed = start + size
        return seconds

    def _launch(
        self, batches: list[Batch], dispatch: Dispatch, rounds: int, catching_up: float
    ) -> PendingBurst:
        if nodes := dispatch.choice.budget.nodes:
            with uninterrupted():
                for scheduler, batch in zip(self.schedulers, batches, strict=True):
                    scheduler.lend_pages(
                        batch.decoding, rounds, nodes, self.plan.memory.max_model_len
                    )
        if self.learner:
            self.learner.before_burst()
        result = self.runner.launch(dispatch.program, batches, rounds)
        pending = PendingBurst(batches, dispatch, rounds, catching_up, result)
        for sequence in pending.decoding:
            sequence.ahead += self._most_tokens(pending, sequence)
            if nodes:
                sequence.noise_seen = max(
                    sequence.noise_seen, len(sequence.tokens) + sequence.ahead
                )
        return pending

    def _most_tokens(self, pending: PendingBurst, sequence: Sequence) -> int:
        drafts = min(pending.dispatch.choice.drafts, self.schedulers[0].most_drafts(sequence))
        return pending.rounds * (drafts + 1)

    def _record(self, pending: PendingBurst) -> None:
        outputs, seconds = pending.result.result()
        self._learn(pending, outputs, seconds)
        rows = [s for batch in pending.batches for s in batch.rows if not s.finished]
        with uninterrupted(), self.results_lock:
            decoded = [sequence for sequence in pending.decoding if not sequence.finished]
            for sequence in rows:
                if sequence.weight_version != (version := self.runner.weights.version):
                    sequence.weight_versions[sequence.generated] = version
            for batch, output in zip(pending.batches, outputs, strict=True):
                self._outputs.record(batch, output)
            for sequence in decoded:
                sequence.ahead -= self._most_tokens(pending, sequence)
                if pending.dispatch.choice.drafts and sequence.params.speculate:
                    sequence.observed = sequence.num_computed_tokens - 1
            for sequence in rows:
                if sequence.finish_reason in ("stop", "length"):
                    self.runner.remember(sequence)
            for scheduler in self.schedulers if pending.prefills else ():
                scheduler.make_snapshots()
        self._copy_slots()
        if self.learner:
            self.learner.after_burst(seconds)
        self._await_masks(rows, _MASK_WAIT, futures.ALL_COMPLETED)

    def _learn(self, pending: PendingBurst, outputs: list[BurstOutput], seconds: float) -> None:
        """What a burst says about the cost of rounds, and about the drafter."""
        (program, choice, control, _), decoding = pending.dispatch, pending.decoding

        def joined(read: Callable[[Any], Any]) -> np.ndarray:
            pairs = zip(pending.batches, outputs, strict=True)
            own = [np.array(read(out.rounds))[..., : len(batch.decoding)] for batch, out in pairs]
            return np.concatenate(own, -1)

        counts, trunks = joined(lambda rounds: rounds.counts), None
        if choice.budget.nodes:
            trunks = joined(lambda rounds: (rounds.tree.trunk_accepted, rounds.tree.trunk_drafted))
        # Near its limit a sequence has no room for drafts, which is no fault of the drafter's.
        verified = [
            s.params.speculate and (program.given_drafts or not s.grammar) for s in decoding
        ]
        room = np.multiply(verified, [s.max_length - len(s.tokens) for s in decoding])
        judged = (counts > 0) & (room - counts.cumsum(0) + counts > choice.drafts)
        # A program's first round also sets up its kernels, which takes longer than several rounds.
        # It does not count at all, so that a new drafter's trial is made again.
        if (is_warm := program in self._round_seconds) or pending.prefills:
            control.count(choice.budget, counts, judged, trunks)
        if pending.prefills or not counts.any():
            return
        if is_warm and choice.conditions == self._dispatcher.conditions(program):
            control.time(choice, counts, seconds, pending.catching_up)
        self._round_seconds[program] = each = seconds / counts.any(1).sum()
        self._is_slow = self.plan.hardware.platform == "cpu" and each > _AWAITED_BURST
        if choice.shares and not choice.drafts:
            self._monitor.rest()

    def _await_masks(self, sequences: list[Sequence], seconds: float, until: str) -> None:
        masks = [s.grammar.prepare() for s in sequences if s.grammar and not s.finished]
        futures.wait(masks, seconds, until)

    def _running(self) -> list[Sequence]:
        return [sequence for scheduler in self.schedulers for sequence in scheduler.running]

    def _burst_length(self, dispatch: Dispatch) -> int:
        """Short if the host is awaited: by a stream, the queue, a stop string or a grammar."""
        (program, choice, *_), running = dispatch, self._running()
        if program not in self._round_seconds:
            return 1
        seconds = _QUIET_BURST
        queued = self.expects_arrivals or any(s.waiting for s in self.schedulers)
        if queued or any(s.streamed or s.params.stop for s in running):
            seconds = _AWAITED_BURST
        if any(s.grammar for s in running):
            seconds = _GRAMMAR_BURST
        rounds = max(int(seconds / self._round_seconds[program]), 1)
        return min(rounds, choice.probe_rounds or MAX_ROUNDS, self.max_rounds)


def _adapters_in_use(schedulers: list[Scheduler]) -> set[Adapter]:
    return {s.adapter for scheduler in schedulers for s in scheduler.running if s.adapter}


def _has_room(schedulers: list[Scheduler], most: int, adapter: Adapter) -> bool:
    return len(_adapters_in_use(schedulers) | {adapter}) <= most


def _first_chunks(missed: dict[Sequence, int], capacity: Capacity) -> list[PrefillChunk]:
    each = (cut(s, s.observed, s.observed + count, capacity.width) for s, count in missed.items())
    return list(itertools.islice(itertools.chain(*each), capacity.chunks))
