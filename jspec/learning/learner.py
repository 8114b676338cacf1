"""A drafter that keeps learning: steps of training between bursts, on the states of the tape.

Only drafts depend on any of this. So whatever goes wrong here ends learning, and not a request.
"""

import math
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec.convert.drafters.description import DrafterConfig
from jspec.convert.drafters.speculators import LEARNT_TOKENS, TRAINED_TOKENS
from jspec.convert.drafters.writing import check_folder, tokens_learnt_in, write_learnt
from jspec.executor.runner import Runner
from jspec.layers import Weight
from jspec.learning.clips import Clips, Excerpt
from jspec.learning.objectives import usual_rate
from jspec.learning.programs import Compiled, Programs, Progress, Values
from jspec.learning.saving import read_tensors
from jspec.learning.share import TimeShare
from jspec.plan import Plan
from jspec.scheduler.scheduler import Scheduler
from jspec.utils.background import Background
from jspec.utils.console import logger, notice
from jspec.utils.errors import JspecError
from jspec.utils.interrupts import uninterrupted
from jspec.utils.problems import as_setup_error

_WARM_UP = 16  # Steps.
# The default rate falls with the root of the tokens beyond these, to this much of a new drafter's.
_FIRST_TOKENS, _LEAST_RATE = 10_000, 0.05
_FIRST_RENEWAL = 64  # Steps. Cached prefixes hold the keys and values of the drafter that it was.
_SAVE_SECONDS = 300
_LOSS_FADING = 0.95


@dataclass
class Tally:
    steps: int = 0
    skipped_steps: int = 0
    tokens: int = 0
    """Each is counted once, however many steps take it."""
    loss: float = 0.0
    """Of recent steps."""


class Learner:
    """Its methods are called under the engine's lock."""

    def __init__(self, plan: Plan, runner: Runner, schedulers: list[Scheduler]) -> None:
        options, stored = plan.config.speculative_config, plan.drafting.weights
        assert options and options.learning_share and stored
        self._plan, self._runner, self._schedulers = plan, runner, schedulers
        self._given_rate, self._original = options.learning_rate, (original := stored.checkpoint)
        with as_setup_error():
            folder = options.learning_folder
            self.folder = None if folder is None else check_folder(folder, original)
            config = original and original.repository.read_json("config.json")
            counts = DrafterConfig(str(options.model), config or {})
            self._learnt_before = counts.get(LEARNT_TOKENS, int, 0)
            self._trained = counts.get(TRAINED_TOKENS, int, math.inf)
        self.tally, self.time = Tally(), TimeShare(options.learning_share)
        self._programs, self._pool = Programs(plan), Background(1, "jspec-learn")
        self._compiled: futures.Future[Compiled] | None = None
        self._progress: Progress | None = None
        """On the device, or on the host while the engine sleeps."""
        self._final: Values = {}
        """On the host: the weights that were drafting when learning stopped."""
        self._begun_at = self._saved_at = 0  # In steps.
        self._next_save = time.monotonic() + _SAVE_SECONDS
        self._saving: list[futures.Future[Any]] = []
        self._random, self._has_stopped = plan.config.entropy(), False
        self.forget_states()

    def forget_states(self) -> None:
        """The tape has gone with the rest of the device's state."""
        sizes, drafts = self._plan.memory.learning, self._plan.settings.num_drafts
        assert sizes is not None
        self._clips = [Clips(sizes, drafts, self._random) for _ in self._schedulers]
        self._aims = np.array([clips.aims for clips in self._clips])
        self.is_due = False
        """It wants a moment with no burst in flight."""

    def before_burst(self) -> None:
        with self.time.spending():
            for clips, scheduler in zip(self._clips, self._schedulers, strict=True):
                clips.follow([] if self._has_stopped else scheduler.running)
            aims, tape = np.array([clips.aims for clips in self._clips]), self._runner.tape
            if not np.array_equal(aims, self._aims):
                each = aims.repeat(self._plan.config.num_devices // len(aims), 0).swapaxes(0, 1)
                slots, starts = (
                    jax.device_put(new.reshape(tape.slots.shape).copy(), tape.slots.sharding)
                    for new in each
                )
                self._runner.tape, self._aims = tape._replace(slots=slots, starts=starts), aims

    def after_burst(self, seconds: float) -> None:
        self.time.earn(seconds)
        with self.time.spending():
            self._update_clips()
            is_wanted = self._wants_a_step()
        self.is_due = is_wanted and self._is_compiled()

    def learn(self) -> None:
        """With no burst in flight, and before any sequence is admitted."""
        self._update_clips()
        try:
            while self.is_due:
                self._step()
                self.is_due = self._wants_a_step()
        except jax.errors.JaxRuntimeError as error:
            self._stop(error)
        if self.folder and time.monotonic() > self._next_save and self._has_news:
            with self.time.spending():
                self._saving = [self._pool.submit(self._save_in_folder())]

    def warm_up(self) -> None:
        self._is_compiled(wait=True)

    def offload(self) -> None:
        """Until the next step."""
        with self.time.spending():
            self._progress = jax.tree.map(np.array, self._progress)

    def swap_in(self) -> None:
        """Draft with what has been learnt, in place of the weights that are there."""
        if self._progress is not None and self._compiled is not None:
            values = jax.device_put(self._progress.values, self._programs.layout.values)
            held = jax.block_until_ready(self._compiled.result().publish(values))
        else:
            likes = {name: weight.get_value() for name, weight in self._programs.held.items()}
            held = {n: jax.device_put(own, likes[n].sharding) for n, own in self._final.items()}
        with uninterrupted():
            for name, value in held.items():
                self._runner.weights.swap(self._programs.held[name], value)

    def make_way_for(self, replaced: Iterable[Weight]) -> None:
        """If a user replaces some of the drafter's weights, learning goes on from those."""
        if {*map(id, replaced)} & {*map(id, self._programs.held.values())}:
            self._progress = None

    def save(self, folder: str) -> Path:
        futures.wait(self._saving)
        with as_setup_error():
            check_folder(folder, self._original)
        return self._writer(folder)()

    def close(self) -> None:
        futures.wait(self._saving)
        if self.folder and self._has_news:
            self._save_in_folder()()
        self._pool.cancel()
        self._progress, self._final, self._has_stopped = None, {}, True

    def _update_clips(self) -> None:
        for clips in self._clips:
            clips.update()

    def _wants_a_step(self) -> bool:
        can_run = self.time.covers_a_step and not self._has_stopped
        return can_run and any(clips.suffice for clips in self._clips)

    def _is_compiled(self, *, wait: bool = False) -> bool:
        """Asking starts that, in the background."""
        if self._compiled is None:
            held = self._runner.tape.states
            states = jax.ShapeDtypeStruct(held.shape, held.dtype, sharding=held.sharding)
            self._compiled = self._pool.submit(lambda: self._programs.compile(states))
        if not (wait or self._runner.waits or self._compiled.done()):
            return False
        if error := self._compiled.exception():
            self._stop(error)
        return error is None

    def _step(self) -> None:
        assert self._compiled is not None
        compiled, programs, tally = self._compiled.result(), self._programs, self.tally
        with self.time.spending():
            if self._progress is None:
                self._progress = compiled.begin(self._values(programs.held))
                self._begun_at = tally.steps
            self._progress = jax.block_until_ready(jax.device_put(self._progress, programs.layout))
        with self.time.spending(on_a_step=True):
            excerpts, new = zip(*(clips.draw() for clips in self._clips), strict=True)
            sent: Excerpt = jax.tree.map(lambda *each: np.stack(each), *excerpts)
            inputs = list(map(self._values, programs.tables)), self._runner.tape.states, sent
            with uninterrupted():
                self._progress, loss = compiled.step(self._progress, *inputs, self._rate)
            if math.isnan(value := float(loss)):
                tally.skipped_steps += 1
                notice("A step of the drafter's learning was not finite. Such steps are skipped.")
                return
            self.swap_in()
        fading = min(_LOSS_FADING, tally.steps / (tally.steps + 1))
        tally.loss = fading * tally.loss + (1 - fading) * value
        tally.steps, tally.tokens = tally.steps + 1, tally.tokens + sum(new)
        if tally.steps >= _FIRST_RENEWAL and tally.steps.bit_count() == 1:  # At each doubling.
            with uninterrupted():
                for scheduler in self._schedulers:
                    scheduler.forget_prefixes()

    @property
    def _rate(self) -> np.float32:
        seen = self._trained + self._learnt_before + self.tally.tokens
        share = max(math.sqrt(_FIRST_TOKENS / (_FIRST_TOKENS + seen)), _LEAST_RATE)
        rate = self._given_rate or share * usual_rate(self._plan.target.hidden_size)
        return np.float32(rate * min((self.tally.steps - self._begun_at + 1) / _WARM_UP, 1))

    def _values(self, weights: dict[str, Weight]) -> Values:
        return {name: self._runner.weights.value(weight) for name, weight in weights.items()}

    def _stop(self, error: BaseException) -> None:
        if not self._has_stopped:
            logger.warning(f"The drafter has stopped learning, and drafts on: {str(error)[:300]}")
            if self.tally.steps:  # The checkpoint may be read again, and has the old ones.
                self._final = jax.tree.map(np.array, self._values(self._programs.held))
        self._progress, self._has_stopped, self.is_due = None, True, False

    @property
    def _has_news(self) -> bool:
        return self.tally.steps > self._saved_at and self._has_weights

    @property
    def _has_weights(self) -> bool:
        weights = self._runner.weights
        own = [*self._programs.held.values(), *self._programs.tables[0].values()]
        return bool(weights.arrays) and not weights.has_lost(own)

    def _save_in_folder(self) -> Callable[[], None]:
        """One that fails is tried again, the next time."""
        folder = self.folder
        assert folder is not None
        steps, write = self.tally.steps, self._writer(str(folder))
        tokens = self._learnt_before + self.tally.tokens
        self._next_save = time.monotonic() + _SAVE_SECONDS

        def save() -> None:
            if tokens_learnt_in(folder) > tokens:
                notice(
                    f"The drafter in {folder} has learnt from more tokens than this one, and is "
                    "kept until that changes. To carry on from it, name that folder as the drafter."
                )
                return
            try:
                write()
                self._saved_at = steps
            except JspecError as error:
                logger.warning(str(error))

        return save

    def _writer(self, folder: str) -> Callable[[], Path]:
        """Reads the weights now. Any thread can then write them."""
        if not self._has_weights:
            raise JspecError("The drafter's weights were lost in an update. Give them all again.")
        tensors = read_tensors(self._plan, self._runner.weights)
        tokens = self._learnt_before + self.tally.tokens

        def write() -> Path:
            with as_setup_error():
                return write_learnt(folder, self._original, tensors, tokens)

        return write
