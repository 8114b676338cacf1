"""The engine's life, from loading to closing. Every way into jspec drives one, from any thread."""

import atexit
import threading
from collections.abc import Iterable

from jspec.engine.dispatch import Dispatcher
from jspec.engine.round_costs import RoundCosts
from jspec.engine.step import Stepper
from jspec.engine.tuning import Tuner, setup_name
from jspec.executor.cluster import Cluster
from jspec.executor.disk_cache import use_disk_cache
from jspec.executor.runner import Runner
from jspec.models import Model
from jspec.plan import Plan
from jspec.plan.hardware import Hardware
from jspec.scheduler.sequence import Sequence
from jspec.utils.console import progress
from jspec.utils.errors import JspecError, SetupError
from jspec.utils.interrupts import uninterrupted

_SLACK = 2**26  # Bytes. A plan fills the device, where stray small arrays may have come since.


class Engine:
    def __init__(
        self,
        plan: Plan,
        cluster: Cluster | None = None,
        *,
        lent: Model | None = None,
        bursts: bool = True,
    ) -> None:
        """A `lent` target is loaded already, and belongs to another engine.

        Without `bursts`, each call to the device is one round, and the host waits for it.
        """
        self._cluster = cluster
        self._lock = threading.Lock()
        self._closed = self._unloaded = False
        if cluster is None:  # Only host 0 would write it, and then compile out of step.
            use_disk_cache()
        tuner = Tuner(plan, cluster)
        self.plan = plan = tuner.plan
        self.runner = Runner(plan, cluster, lent)
        self._costs = RoundCosts(plan, setup_name(plan))
        self.dispatcher = Dispatcher(plan, self.runner.compiler, self._costs.ratios)
        self.stepper = Stepper(plan, self.runner, self.dispatcher)
        if not bursts:
            self.stepper.max_rounds, self.stepper.overlap = 1, False
        self.schedulers = self.stepper.schedulers
        try:
            if cluster is None:
                self._compile_early()
                self.runner.weights.load()
            else:  # Other hosts are not listening yet.
                with cluster.together():
                    self.runner.weights.load()
            tuner.finish()
            if cluster is None or cluster.leads:
                self.runner.allocate()
        except BaseException:
            tuner.cancel()
            self.runner.close()
            self.runner.weights.free()  # A notebook keeps the traceback, and so would keep them.
            raise
        if cluster is not None and cluster.leads:
            atexit.register(self.close)  # The other hosts wait for it.

    @property
    def compile_seconds(self) -> float:
        """Spent waiting for the compiler."""
        return self.runner.compile_seconds

    @property
    def is_compiling(self) -> bool:
        return not self.runner.compiler.is_idle

    def add(self, sequences: Iterable[Sequence]) -> None:
        with self._lock:
            self._check_open()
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
                    self.stepper.free_finished()
                finally:
                    self._lock.release()

    def step(self, *, show_progress: bool = False) -> None:
        """Run one burst, which may prefill too. Whatever it raises, the engine stays usable."""
        with self._lock:
            self.runner.show_progress, self.runner.waits = show_progress, self.dispatcher.waits
            self._reload()
            try:
                self.stepper.step()
                self._costs.save()
            except BaseException:
                self.stepper.start_over()
                raise
            finally:
                with uninterrupted():
                    self.stepper.free_finished()

    def warm_up(self, kinds: list[Sequence], sizes: Iterable[int], *, show_progress: bool) -> None:
        """Compile all that batches of these `sizes` can need, of sequences like these."""
        with self._lock:
            self._check_open()
            self._reload()
            runner = self.runner
            programs = dict.fromkeys(
                [*runner.state_ops, *self.dispatcher.all_programs(kinds, sizes)]
            )
            runner.show_progress, runner.waits = False, True
            runner.prepare(programs)
            runner.allocate()
            for program in progress("Compiling", show=show_progress, iterable=programs):
                runner.make_ready(program, rehearse=True)

    def forget(self) -> None:
        """Drop the caches, and earlier responses. Running sequences are prefilled again."""
        with self._lock:
            self.stepper.start_over()
            self.runner.forget_responses()

    def unload(self) -> None:
        """Give all device memory back until the next step, unless one is running now."""
        if self._cluster is None and self._lock.acquire(blocking=False):
            try:
                self._unloaded = not self._closed
                self._free()
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock, uninterrupted():
            if not self._closed:
                self._closed, self._unloaded = True, False
                self._free()
                for scheduler in self.schedulers:
                    while scheduler.waiting:
                        scheduler.waiting.pop().abort()
                self.runner.close()
                if self._cluster is not None:
                    self._cluster.leave()

    def _free(self) -> None:
        with uninterrupted():
            self.stepper.start_over()
            self.runner.weights.free()

    def _reload(self) -> None:
        if not self._unloaded:
            return
        config, memory = self.plan.config, self.plan.memory
        room = Hardware.find(config.gpu_memory_utilization, config.num_devices).budget
        if room < memory.total - _SLACK:
            raise SetupError(
                "This LLM gave up its memory when the cell that made it ran again, and no longer "
                "fits. Use the newer LLM, or close() that first."
            )
        self.runner.weights.load()
        self._unloaded = False

    def _check_open(self) -> None:
        if self._closed:
            raise JspecError("This LLM is closed. Create another.")

    def _compile_early(self) -> None:
        """While weights load. On a CPU, all but the first would delay anything but a download."""
        first, *rest = self.dispatcher.first_programs()
        self.runner.waits = self.dispatcher.waits
        self.runner.prepare([*self.runner.state_ops, first])
        stored = self.plan.weights.checkpoint
        is_here = stored is None or all(map(stored.repository.has, stored.files))
        self.runner.wish([] if is_here and self.plan.hardware.platform == "cpu" else rest)
