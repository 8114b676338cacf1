"""The requests of one call."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, Self

import numpy as np

from jspec.api.outputs import Results, Speculation
from jspec.engine.engine import NO_WEIGHTS, Engine
from jspec.engine.metrics import Metrics
from jspec.engine.request import Request, make_sequences
from jspec.engine.request_queue import Changes, RequestQueue
from jspec.scheduler.sequence import Sequence
from jspec.text.prompts import Prompt
from jspec.utils.console import logger, progress
from jspec.utils.errors import JspecError, RequestError


class Job:
    def __init__(
        self,
        engine: Engine,
        inputs: Iterable[tuple[Callable[[], Prompt], Any]],
        entropy: np.random.Generator,
        make: Callable[..., list[Sequence]] = make_sequences,
        metrics: Metrics | None = None,
    ) -> None:
        """`inputs` are what reads each prompt, and the options for `make`.

        A request that cannot run fails alone. If none can, the first error is raised.
        """
        if engine.lacks_weights:
            raise JspecError(NO_WEIGHTS)
        self._engine = engine
        self.requests: list[Request] = []
        errors = []
        for index, (read, params) in enumerate(inputs):
            prompt = Prompt(None, [])
            try:
                prompt = read()
                sequences = make(prompt, params, engine.plan, entropy)
            except RequestError as error:
                errors.append((index, error))
                sequences = [Sequence(tokens=[], prompt_length=0, max_length=0)]
                sequences[0].fail(str(error))
            self.requests.append(Request(str(index), prompt, sequences))
        if errors and len(errors) == len(self.requests):
            raise errors[0][1]
        if errors:
            logger.warning("%d of the prompts cannot run. Prompt %d: %s", len(errors), *errors[0])
        self._sequences = [sequence for request in self.requests for sequence in request.sequences]
        self._queue, self._began = RequestQueue(engine, metrics), self._clock()

    @property
    def size(self) -> int:
        return len(self._sequences)

    @property
    def generated(self) -> int:
        return self._queue.generated

    @property
    def seconds(self) -> float:
        """Since the job began, prefill included and compilation left out."""
        return self._clock() - self._began

    def run(self, *, streamed: bool, show_progress: bool) -> Generator[Changes, None, None]:
        """Step until all is finished, yielding what changed. Leaving early cancels the rest."""
        try:
            self._queue.add(self.requests, streamed=streamed)
            while self._queue:
                yield self._queue.step(show_progress=show_progress)
        finally:
            self._queue.cancel()

    def complete(self, *, show_progress: bool) -> Self:
        with (
            progress("Generating", show=show_progress, total=self.size, miniters=0) as bar,
            contextlib.closing(self.run(streamed=False, show_progress=show_progress)) as steps,
        ):
            for changed in steps:
                bar.set_postfix_str(f"{self.generated} tokens", refresh=False)
                bar.update(sum(s.finished for sequences in changed.values() for s in sequences))
        return self

    def results(self) -> Results:
        return Results(filter(None, (r.report(r.sequences) for r in self.requests)))

    def summary(self) -> str:
        total = sum((sequence.speculation for sequence in self._sequences), Speculation())
        seconds = self.seconds
        shares = " ".join(f"{share:.0%}" for share in total.acceptance_by_position)
        accepted = f", {total.accepted} of {total.drafted} drafts accepted (by position: {shares})"
        return (
            f"{self.generated} tokens in {seconds:.1f} s: {self.generated / seconds:.1f} tokens/s, "
            f"{total.tokens_per_round:.2f} tokens per round{accepted if total.drafted else ''}"
        )

    def _clock(self) -> float:
        return time.perf_counter() - self._engine.compile_seconds
