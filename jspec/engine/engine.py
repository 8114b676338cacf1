"""The engine's step: schedule, run, record. Every way into jspec drives this."""

import threading
from collections.abc import Iterable

from jspec.decode.burst import MAX_ROUNDS
from jspec.engine.interrupts import uninterrupted
from jspec.engine.programs import use_disk_cache
from jspec.engine.recorder import Recorder
from jspec.engine.runner import Runner
from jspec.engine.scheduler import Scheduler
from jspec.engine.sequence import Sequence
from jspec.errors import JspecError
from jspec.plan import Plan
from jspec.plan.load import free_weights, load_weights

# How long a burst should take, in seconds. Nothing reaches the host while one runs.
_AWAITED_BURST = 0.05
_QUIET_BURST = 0.5


class Engine:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        memory = plan.memory
        self.scheduler = Scheduler(
            memory.layout, memory.max_prefill_tokens, plan.settings.num_drafts, memory.window
        )
        self._recorder = Recorder(plan.text.tokenizer)
        self._round_seconds = _QUIET_BURST
        self._lock = threading.Lock()
        self._closed = False
        self.results_lock = threading.Lock()
        """Held while tokens are added to sequences, so that other threads can read them whole."""
        use_disk_cache()
        try:
            load_weights(plan)
            self.runner = Runner(plan)
            self.runner.allocate()
        except BaseException:
            free_weights(plan)  # A notebook keeps the traceback, and so would keep the weights.
            raise

    def add(self, sequences: Iterable[Sequence]) -> None:
        with self._lock:
            if self._closed:
                raise JspecError("This LLM is closed. Create another.")
            self.scheduler.waiting.extend(sequences)

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """Safe at any moment. During a step, the pages come back when the step ends."""
        with uninterrupted():
            for sequence in sequences:
                sequence.abort()
            if self._lock.acquire(blocking=False):
                try:
                    self.scheduler.sweep()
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
                    self.scheduler.sweep()

    def close(self) -> None:
        with self._lock, uninterrupted():
            if not self._closed:
                self._closed = True
                self._start_over()
                while self.scheduler.waiting:
                    self.scheduler.waiting.pop().abort()
                free_weights(self.plan)

    def _step(self) -> None:
        scheduler, runner = self.scheduler, self.runner
        with uninterrupted():
            scheduler.sweep()
            admitted = scheduler.admit()
        if not scheduler.running:
            return
        runner.allocate()
        for sequence in admitted:
            runner.start(sequence)

        if pieces := scheduler.next_pieces():
            logprobs = runner.prefill(pieces, scheduler.piece_width, scheduler.max_pieces)
            with uninterrupted():
                self._recorder.prefill(pieces, logprobs)
        # Prompts go first, so that bursts run on full batches. Only streams cannot wait for that.
        prefilling = not all(sequence.prefilled for sequence in scheduler.running)
        if prefilling and not any(s.streamed and s.prefilled for s in scheduler.running):
            return

        with uninterrupted():
            sequences, rounds = scheduler.reserve_burst(1 if prefilling else self._burst_length())
        if sequences:
            outputs = runner.burst(sequences, rounds)
            self._round_seconds = runner.seconds / max(int(outputs.counts.any(1).sum()), 1)
            with uninterrupted(), self.results_lock:
                self._recorder.burst(sequences, outputs)

    def _burst_length(self) -> int:
        """Short if the host is awaited: by a stream, the queue, or a stop string to look for."""
        running = self.scheduler.running
        if any(sequence.streamed and not sequence.generated for sequence in running):
            return 1
        awaited = self.scheduler.waiting or any(s.streamed or s.params.stop for s in running)
        rounds = (_AWAITED_BURST if awaited else _QUIET_BURST) / self._round_seconds
        return min(max(int(rounds), 1), MAX_ROUNDS)

    def _start_over(self) -> None:
        """Drop the device state, which may be ahead of the host's or lost to a failed program."""
        with uninterrupted():
            self.runner.free()
            while self.scheduler.running:
                self.scheduler.preempt()
