"""The loop of training: what each step sees, when it is measured, and when it is saved."""

import math
import sys
import time
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from jspec.api.outputs import Speculation, count_rounds
from jspec.convert.drafters.speculators import TRAINED_TOKENS
from jspec.learning.objectives import usual_rate
from jspec.learning.rows import PIECE, Row, Turn, pack
from jspec.methods.learned import ENOUGH_TOKENS
from jspec.models import Model
from jspec.plan import Plan
from jspec.training.folder import Folder
from jspec.training.options import TrainConfig
from jspec.training.student import Student
from jspec.training.teacher import Teacher
from jspec.training.train_step import Learner, Progress
from jspec.utils.console import logger
from jspec.utils.console import progress as progress_bar
from jspec.utils.errors import JspecError

MAX_ANCHORS = 512  # In a row, for each step.
_ENOUGH_HELD_OUT = 32
_SPLIT, _VALUES, _ORDER, _ANCHORS = range(4)  # Streams of randomness.


class Trainer:
    """A step's rows and anchors follow from the seed and its number, so resuming is exact."""

    def __init__(
        self,
        plan: Plan,
        target: Model,
        student: Student,
        talks: list[list[Turn]],
        options: TrainConfig,
    ) -> None:
        self._plan, self._student, self._options = plan, student, options
        talks = [talk for talk in talks if talk]
        order = self._random(_SPLIT).permutation(len(talks))
        parts = np.split(order, [min(options.held_out, max(len(talks) // 10, 1))])
        held, used = ([turn for number in part for turn in talks[number]] for part in parts)
        self._held_out = len(parts[0])

        longest = max(len(prompt) + len(response) for prompt, response in held + used)
        length = math.ceil(min(plan.memory.max_model_len, 8 * longest) / PIECE) * PIECE
        rows, held_rows = pack(used, length), pack(held, length)
        self._rows, self._held = len(rows), range(len(rows), len(rows) + len(held_rows))
        self._teacher = Teacher(plan, target, student.drafter.taps, rows + held_rows, length)

        answers = np.concatenate([response for _, response in used])
        self.tokens = len(answers)
        self._anchors = min(math.ceil(self.tokens / len(rows) / 16) * 16, MAX_ANCHORS)
        self._batch = options.batch_size or plan.config.num_devices
        self._epoch = math.ceil(len(rows) / self._batch)
        self.steps = options.epochs * self._epoch
        self._frozen = student.frozen(
            target, np.bincount(answers, minlength=plan.target.vocab_size)
        )
        rate = options.learning_rate or usual_rate(plan.target.hidden_size)
        devices = (plan.hardware.devices or [plan.hardware.device])[: plan.config.num_devices]
        self._learner = Learner(student, self._frozen, devices, rate, self.steps)

    def run(self, folder: Folder) -> None:
        keep_one = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        with ocp.CheckpointManager(folder.checkpoints, options=keep_one) as saved:
            if done := saved.latest_step() or 0:
                state = saved.restore(done, args=ocp.args.StandardRestore(self._learner.abstract))
            else:
                first = self._student.initial(self._frozen, self._random(_VALUES))
                state = self._learner.begin(first)
            with progress_bar("Training", total=self.steps, initial=done) as bar:
                bar.write(self._report(state, done), sys.stderr)
                due = time.monotonic() + self._options.save_seconds
                for step in range(done + 1, self.steps + 1):
                    state, loss = self._step(state, step)
                    bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                    bar.update()
                    if step < self.steps and time.monotonic() >= due:
                        _save(saved, step, state)
                        due = time.monotonic() + self._options.save_seconds
                    if step == self.steps or step % self._measured_every == 0:
                        bar.write(self._report(state, step), sys.stderr)
            config = self._student.config | {TRAINED_TOKENS: self.tokens}
            folder.publish(config, self._student.tensors(state.values, self._frozen))
            if done < self.steps:
                _save(saved, self.steps, state)

    def judge_data(self) -> None:
        if self.tokens < ENOUGH_TOKENS:
            logger.warning(
                f"{self.tokens:,} tokens of answers are too little data: on other prompts, this "
                "drafter will do far worse than the figures above. Train on at least "
                f"{ENOUGH_TOKENS:,}, from prompts as varied as those that you will serve."
            )
        if self._held_out < _ENOUGH_HELD_OUT:
            logger.warning(
                f"The figures above are rough, since only {self._held_out} of the prompts were "
                f"held out. It takes about {_ENOUGH_HELD_OUT}: give more prompts, or raise "
                "--held-out."
            )

    @property
    def _measured_every(self) -> int:
        """Each epoch, but from 4 to 20 times in all."""
        return int(np.clip(self._epoch, math.ceil(self.steps / 20), math.ceil(self.steps / 4)))

    def _step(self, state: Progress, step: int) -> tuple[Progress, float]:
        epoch, index = divmod(step - 1, self._epoch)
        order = self._random(_ORDER, epoch).permutation(self._rows)
        numbers = order.take(range(index * self._batch, (index + 1) * self._batch), mode="wrap")
        lessons, random = self._teacher.lessons(numbers.tolist()), self._random(_ANCHORS, step)
        anchors = [random.permutation(np.flatnonzero(lesson.row.anchors)) for lesson in lessons]
        state, loss = self._learner.learn(state, lessons, self._padded(anchors))
        if not math.isfinite(loss):
            raise JspecError(
                f"The loss is {loss} at step {step}. Train again with a lower --learning-rate. "
                "In a new folder, --data can name this run's training/responses.jsonl."
            )
        return state, loss

    def _report(self, state: Progress, step: int) -> str:
        total, count = Speculation(), self._plan.config.num_devices
        for first in range(0, len(self._held), count):
            numbers = self._held[first : first + count]
            lessons = self._teacher.lessons(np.resize(numbers, count).tolist())
            runs = np.zeros(
                (count, len(lessons[0].row.tokens) + 1), int
            )  # Padding writes the last.
            anchors = [np.flatnonzero(lesson.row.anchors) for lesson in lessons]
            for start in range(0, max(map(len, anchors)), self._anchors):
                some = self._padded([own[start:] for own in anchors])
                right = self._learner.guess(state, lessons, some)
                np.put_along_axis(runs, some, right.cumprod(1).sum(1), 1)
            for index in range(len(numbers)):
                total += _simulated_rounds(lessons[index].row, runs[index], self._student.drafts)
        shares = " ".join(f"{share:.0%}" for share in total.acceptance_by_position)
        return (
            f"Step {step} of {self.steps}: {total.tokens_per_round:.2f} tokens per round on "
            f"{self._held_out:,} held-out prompts ({total.rounds:,} rounds; by position: {shares})"
        )

    def _padded(self, anchors: list[np.ndarray]) -> np.ndarray:
        filler = np.full(self._anchors, -1)
        return np.array([np.append(own, filler)[: self._anchors] for own in anchors], np.int32)

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([(self._plan.config.seed or 0) % 2**64, *stream])


def _save(saved: Any, step: int, state: Progress) -> None:
    try:
        saved.save(step, args=ocp.args.StandardSave(state))
    except ValueError as error:  # How TensorStore reports a write that failed.
        raise OSError(str(error)[:200]) from error


def _simulated_rounds(row: Row, runs: np.ndarray, drafts: int) -> Speculation:
    """The rounds that the engine would take, given how many drafts are right at each anchor."""
    rounds, reached = [], 0
    for anchor in np.flatnonzero(row.anchors).tolist():
        if anchor >= reached:
            drafted = int(min(drafts, row.end[anchor] - anchor - 2))
            rounds.append((drafted, min(int(runs[anchor]), drafted)))
            reached = anchor + rounds[-1][1] + 1
    return count_rounds(rounds)
