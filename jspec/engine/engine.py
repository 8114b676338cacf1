"""The engine's life, from loading to closing. Every way into jspec drives one, from any thread."""

import atexit
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import jax

from jspec.convert.peft import MERGE
from jspec.engine.dispatch import Dispatcher
from jspec.engine.round_costs import RoundCosts
from jspec.engine.sleep import CACHE, TAGS, WEIGHTS, Sleep, check_sleep, check_tags
from jspec.engine.step import Stepper
from jspec.engine.tuning import Tuner, setup_name
from jspec.executor.cluster import Cluster
from jspec.executor.compiler import ProgramKey
from jspec.executor.disk_cache import use_disk_cache
from jspec.executor.runner import Runner
from jspec.loader.update import Change
from jspec.models import Model
from jspec.plan import Plan
from jspec.plan.hardware import Hardware
from jspec.plan.learning import ONE_HOST
from jspec.scheduler.sequence import Sequence
from jspec.utils.console import progress
from jspec.utils.errors import JspecError, SetupError
from jspec.utils.interrupts import uninterrupted

_SLACK = 2**26  # Bytes. A plan fills the device, where stray small arrays may have come since.
NO_WEIGHTS = (
    "The weights were discarded, by sleep(level=2) or by an update that failed. Give them all to "
    "update_weights."
)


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
        if cluster is not None and plan.config.enable_lora:
            raise SetupError(f"An adapter cannot be used across hosts. {MERGE}")
        if cluster is not None and plan.memory.learning:
            raise SetupError(ONE_HOST)
        self._cluster = cluster
        self._lock = threading.Lock()
        self._closed = self._unloaded = False
        self._sleep, self._is_whole = Sleep(), True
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
        self.schedulers, self.learner = self.stepper.schedulers, self.stepper.learner
        try:
            if cluster is None:
                following = self._compile_early()
                self.runner.weights.load()
                self.runner.prepare(following)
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
        if self.learner and self.learner.folder:
            atexit.register(self.close)  # Which saves the drafter.

    @property
    def compile_seconds(self) -> float:
        """Spent waiting for the compiler."""
        return self.runner.compile_seconds

    @property
    def is_compiling(self) -> bool:
        return not self.runner.compiler.is_idle

    @property
    def is_sleeping(self) -> bool:
        return bool(self._sleep.tags)

    @property
    def lacks_weights(self) -> bool:
        """Nothing can run until an update brings them."""
        can_return = self.is_sleeping or self._unloaded or self.runner.weights.can_reload
        return not (self._is_whole or can_return)

    def add(self, sequences: Iterable[Sequence]) -> None:
        """Those of one adapter queue together, since a batch has room for few adapters."""
        by_adapter = defaultdict(list)
        for sequence in sequences:
            by_adapter[sequence.adapter].append(sequence)
        with self._lock:
            self._check_open()
            for sequence in itertools.chain(*by_adapter.values()):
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
            if not self.is_sleeping:
                self._step(show_progress)
                return
            with uninterrupted():
                self.stepper.free_finished()
        self._sleep.wait()

    def _step(self, show_progress: bool) -> None:
        self.runner.show_progress, self.runner.waits = show_progress, self.dispatcher.waits
        self._reload()
        for sequence in self._open_sequences() if self.lacks_weights else ():
            sequence.fail(NO_WEIGHTS)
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
            if self.is_sleeping or self.lacks_weights:
                raise JspecError("Warming up runs the model. Call wake_up or update_weights first.")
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
            if self.learner:
                self.learner.warm_up()

    def save_drafter(self, folder: str) -> Path:
        with self._lock:
            self._check_open()
            if self.learner is None:
                raise JspecError("This LLM's drafter is not learning. Set learning_share.")
            return self.learner.save(folder)

    def forget(self) -> None:
        """Drop the caches, and earlier responses. Running sequences are prefilled again."""
        with self._lock:
            self.stepper.start_over()
            self.runner.forget_responses()

    def change_weights(self, plan_changes: Callable[[], list[Change]], version: str | None) -> None:
        """Running sequences are prefilled again. Earlier responses stay, to be drafted from."""
        with self._lock, jax.set_mesh(None):  # A trainer may have set a mesh of its own.
            self._check_alone("Weights cannot be replaced")
            weights = self.runner.weights
            if self._unloaded:
                self._reload()
            changes = plan_changes()
            self.stepper.start_over()
            weights.can_reload = False
            if self.learner:
                self.learner.make_way_for(change.weight for change in changes)
            try:
                weights.change(changes)
            finally:
                self._is_whole = weights.is_whole
            if version is not None:
                weights.version = version

    def sleep(self, level: int, mode: str) -> None:
        check_sleep(level, mode)
        with self._lock:
            self._check_alone("An engine cannot sleep")
            while mode == "wait" and not self.is_sleeping and self._open_sequences():
                self._step(False)
            with uninterrupted():
                for sequence in self._open_sequences() if mode == "abort" else ():
                    sequence.abort()
                self.stepper.free_finished()
                self._sleep.begin(*[WEIGHTS, CACHE] * bool(level))
            if level and self.runner.weights.arrays:
                self._is_whole = False
                self.stepper.start_over()
                if level == 2:
                    self.runner.weights.discard()
                self._offload()

    def release_cache(self) -> None:
        with self._lock:
            if not self.is_sleeping:
                raise JspecError("The cache is in use. Call sleep(level=0) first.")
            self._sleep.begin(CACHE)
            self.stepper.start_over()

    def wake_up(self, tags: str | Iterable[str] | None) -> bool:
        """Whether all is awake. The cache is allocated by the next step."""
        tags = check_tags(tags)
        with self._lock:
            self._check_open()
            if WEIGHTS in tags and not self._unloaded:
                self.runner.weights.restore()
                self._is_whole = self.runner.weights.is_whole
            self._sleep.end(tags)
            return not self.is_sleeping

    def unload(self) -> None:
        """Give all device memory back until the next step, unless one is running now."""
        if self._cluster is None and self._lock.acquire(blocking=False):
            try:
                self._unloaded = not self._closed
                if self.runner.weights.can_reload and not self.learner:
                    self._free()
                else:
                    self.stepper.start_over()
                    self._offload()
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock, uninterrupted():
            if not self._closed:
                self._closed, self._unloaded = True, False
                self._sleep.end(TAGS)
                if self.learner:
                    self.learner.close()
                self._free()
                for scheduler in self.schedulers:
                    while scheduler.waiting:
                        scheduler.waiting.pop().abort()
                self.runner.close()
                if self._cluster is not None:
                    self._cluster.leave()

    def _offload(self) -> None:
        self.runner.weights.offload()
        if self.learner:
            self.learner.offload()

    def _free(self) -> None:
        with uninterrupted():
            self.stepper.start_over()
            self.runner.weights.free()

    def _reload(self) -> None:
        """What was given up, as far as it can be had again."""
        weights = self.runner.weights
        if self._unloaded:
            if Hardware.of(self.plan.config).budget < self.plan.memory.total - _SLACK:
                raise SetupError(
                    "This LLM gave up its memory when the cell that made it ran again, and no "
                    "longer fits. Use the newer LLM, or close() that first."
                )
        elif self._is_whole or self._closed:
            return
        if weights.can_reload:
            weights.load()
            if self.learner:
                self.learner.swap_in()
        else:
            weights.restore()
        self._unloaded, self._is_whole = False, weights.is_whole

    def _open_sequences(self) -> list[Sequence]:
        held = (
            s for scheduler in self.schedulers for s in (*scheduler.running, *scheduler.waiting)
        )
        return [sequence for sequence in held if not sequence.finished]

    def _check_alone(self, subject: str) -> None:
        self._check_open()
        if self._cluster is not None:
            raise JspecError(f"{subject} across hosts. Close this LLM, and create another.")

    def _check_open(self) -> None:
        if self._closed:
            raise JspecError("This LLM is closed. Create another.")

    def _compile_early(self) -> list[ProgramKey]:
        """While weights load. On a CPU, all but the first would delay anything but a download.

        Returns the program that can take over the core that loading leaves free.
        """
        first, *rest = self.dispatcher.first_programs()
        self.runner.waits = self.dispatcher.waits
        self.runner.prepare([*self.runner.state_ops, first])
        stored = self.plan.weights.checkpoint
        is_here = stored is None or all(map(stored.repository.has, stored.files))
        self.runner.wish([] if is_here and self.plan.hardware.platform == "cpu" else rest)
        return rest[:1]
