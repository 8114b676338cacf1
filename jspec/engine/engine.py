"""The engine's step: schedule, run, record. Every way into jspec drives this."""

import atexit
import contextlib
import os
import threading
import traceback
from collections.abc import Iterable

from jspec.config import EngineConfig
from jspec.decode.burst import MAX_ROUNDS
from jspec.engine.cluster import Cluster, join_cluster
from jspec.engine.diagnosis import Watch
from jspec.engine.interrupts import uninterrupted
from jspec.engine.programs import use_disk_cache
from jspec.engine.recorder import Recorder
from jspec.engine.runner import Runner
from jspec.engine.scheduler import Scheduler
from jspec.engine.sequence import Sequence
from jspec.errors import JspecError
from jspec.plan import Plan, make_plan
from jspec.plan.load import free_weights, load_weights

# How long a burst should take, in seconds. Nothing reaches the host while one runs.
_AWAITED_BURST = 0.05
_QUIET_BURST = 0.5


class Engine:
    """Each replica of a data-parallel mesh has its own scheduler, and they all step together."""

    def __init__(self, plan: Plan, cluster: Cluster | None = None) -> None:
        self.plan, self._cluster = plan, cluster
        memory, drafts = plan.memory, plan.settings.num_drafts
        self.schedulers = [
            Scheduler(
                memory.layout,
                memory.max_prefill_tokens,
                drafts,
                memory.window,
                memory.predicted_drafts,
            )
            for _ in range(plan.config.data_parallel_size)
        ]
        self._recorder = Recorder(plan.text.tokenizer, Watch(plan))
        self._round_seconds = _QUIET_BURST
        self._lock = threading.Lock()
        self._closed = False
        self.results_lock = threading.Lock()
        """Held while tokens are added to sequences, so that other threads can read them whole."""
        if cluster is None:  # Only host 0 would write it, and then compile out of step.
            use_disk_cache()
        try:
            with cluster.together() if cluster else contextlib.nullcontext():
                load_weights(plan)
            self.runner = Runner(plan, cluster)
            if cluster is None or cluster.leads:
                self.runner.allocate()
        except BaseException:
            free_weights(plan)  # A notebook keeps the traceback, and so would keep the weights.
            raise
        if cluster is not None and cluster.leads:
            atexit.register(self.close)  # The other hosts wait for it.

    def add(self, sequences: Iterable[Sequence]) -> None:
        with self._lock:
            if self._closed:
                raise JspecError("This LLM is closed. Create another.")
            for sequence in sequences:
                least = min(self.schedulers, key=lambda s: len(s.waiting) + len(s.running))
                least.waiting.append(sequence)

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """Safe at any moment. During a step, the pages come back when the step ends."""
        with uninterrupted():
            for sequence in sequences:
                sequence.abort()
            if self._lock.acquire(blocking=False):
                try:
                    self._sweep()
                finally:
                    self._lock.release()

    def step(self, *, show_progress: bool = False) -> None:
        """Run a pass of prefill, a burst, or both. Whatever it raises, the engine stays usable."""
        with self._lock:
            self.runner.show_progress = show_progress
            try:
                self._step()
            except BaseException:
                self._start_over()
                raise
            finally:
                with uninterrupted():
                    self._sweep()

    def close(self) -> None:
        with self._lock, uninterrupted():
            if not self._closed:
                self._closed = True
                self._start_over()
                for scheduler in self.schedulers:
                    while scheduler.waiting:
                        scheduler.waiting.pop().abort()
                free_weights(self.plan)
                if self._cluster is not None:
                    self._cluster.leave()

    def _step(self) -> None:
        schedulers, runner = self.schedulers, self.runner
        with uninterrupted():
            self._sweep()
            admitted = [scheduler.admit() for scheduler in schedulers]
        if not (running := self._running()):
            return
        runner.allocate()
        for replica, sequences in enumerate(admitted):
            for sequence in sequences:
                runner.start(sequence, replica)

        with uninterrupted():
            pieces = [scheduler.next_pieces() for scheduler in schedulers]
        if any(pieces):
            logprobs = runner.prefill(pieces, schedulers[0].piece_width, schedulers[0].max_pieces)
            with uninterrupted():
                for done in zip(pieces, logprobs, strict=True):
                    self._recorder.prefill(*done)
        # Prompts go first, so that bursts run on full batches. Only streams cannot wait for that.
        prefilling = not all(sequence.prefilled for sequence in running)
        if prefilling and not any(s.streamed and s.prefilled for s in running):
            return

        wanted = 1 if prefilling else self._burst_length()
        with uninterrupted():
            batches, rounds = zip(*(s.reserve_burst(wanted) for s in schedulers), strict=True)
        if any(batches):
            outputs = runner.burst(list(batches), min(rounds))
            self._round_seconds = runner.seconds / max(
                1, *(int(o.counts.any(1).sum()) for o in outputs)
            )
            with uninterrupted(), self.results_lock:
                for batch, output in zip(batches, outputs, strict=True):
                    self._recorder.burst(batch, output)
                    for sequence in batch:
                        if sequence.finish_reason in ("stop", "length"):
                            runner.remember(sequence)

    def _running(self) -> list[Sequence]:
        return [sequence for scheduler in self.schedulers for sequence in scheduler.running]

    def _sweep(self) -> None:
        for scheduler in self.schedulers:
            scheduler.sweep()

    def _burst_length(self) -> int:
        """Short if the host is awaited: by a stream, the queue, or a stop string to look for."""
        running, queued = self._running(), any(s.waiting for s in self.schedulers)
        if any(sequence.streamed and not sequence.generated for sequence in running):
            return 1
        awaited = queued or any(s.streamed or s.params.stop for s in running)
        rounds = (_AWAITED_BURST if awaited else _QUIET_BURST) / self._round_seconds
        return min(max(int(rounds), 1), MAX_ROUNDS)

    def _start_over(self) -> None:
        """Drop the device state, which may be ahead of the host's or lost to a failed program."""
        with uninterrupted():
            self.runner.free()
            for scheduler in self.schedulers:
                while scheduler.running:
                    scheduler.preempt()


def start_engine(config: EngineConfig) -> Engine | None:
    """On any host but the first, this returns None once that one has closed its engine."""
    cluster = join_cluster(config)
    if cluster is None:
        return Engine(make_plan(config))
    try:
        engine = Engine(cluster.plan(config), cluster)
    except BaseException:
        cluster.leave()
        raise
    if cluster.leads:
        return engine
    try:
        engine.runner.follow()
    except BaseException:
        # An orderly exit would wait for the other hosts, which are waiting for this one.
        traceback.print_exc()
        os._exit(1)
    cluster.leave()
    return None
