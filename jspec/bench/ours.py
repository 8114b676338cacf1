"""jspec as a contender."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from flax import nnx

from jspec.api.config import EngineConfig
from jspec.api.sampling_params import SamplingParams
from jspec.bench.backend import Contender, Job, Mark, Request, Run, peak_resident
from jspec.bench.trace import idle_share, mark_decoding, tracing
from jspec.drafters.dflash import DFlash
from jspec.drafters.medusa import Medusa
from jspec.layers import MoE
from jspec.llm import LLM, engine_of
from jspec.loader.hf import keep_torch_out
from jspec.models import Model
from jspec.plan import Plan, make_plan
from jspec.plan.memory import size_of
from jspec.utils.errors import JspecError


class Jspec(Contender):
    def __init__(
        self,
        keywords: dict[str, Any],
        *,
        predicted: bool = False,
        wrong: bool = False,
        one_round: bool = False,
    ) -> None:
        keep_torch_out()
        spoiled = mock.patch("jspec.engine.start.make_plan", _plan_with_random_drafter)
        with spoiled if wrong else contextlib.nullcontext():
            self._llm = LLM(**keywords)
        self._engine = engine_of(self._llm)
        self._plan, self._predicted = self._engine.plan, predicted
        if one_round:
            self._engine.stepper.max_rounds, self._engine.stepper.overlap = 1, False
        self._target_bytes = _bytes_per_pass(self._plan.target)
        self._drafter_bytes = _bytes_per_pass(self._plan.drafting.drafter)

    def warm_up(self, jobs: list[Job]) -> None:
        """A batch shrinks as its requests end, so every smaller size is compiled too."""
        rows = min(max(len(job.requests) for job in jobs), self._plan.memory.layout.num_slots)
        self._llm.warm_up(self._params(jobs[0].requests[0]), batch_sizes=range(1, rows + 1))
        for job in jobs if self._predicted else jobs[:1]:  # Predictions have programs by length.
            self.run(Job([job.requests[0].brief]))

    def run(self, job: Job, on_first: Callable[[], None] = lambda: None) -> Run:
        """Takes the steps of `LLM.stream` or `LLM.generate`, and notes the first tokens' time."""
        llm, engine = self._llm, self._engine
        compiled, began = engine.runner.compile_seconds, time.perf_counter()
        prompts = [request.prompt for request in job.requests]
        work = llm._job(prompts, llm._reader.completion, list(map(self._params, job.requests)))
        sequences = [sequence for request in work.requests for sequence in request.sequences]

        def mark() -> Mark:
            seconds = time.perf_counter() - began - (engine.runner.compile_seconds - compiled)
            longest = max((s.speculation for s in sequences), key=lambda s: s.rounds)
            at_once = isinstance(self._plan.drafting.module, DFlash | Medusa)
            passes = sum(longest.drafted_by_position[:1]) if at_once else longest.drafted
            read = longest.rounds * self._target_bytes + passes * self._drafter_bytes
            return Mark(seconds, work.generated, longest.rounds, read)

        # The first burst is one round, or much of decoding would count as prefill.
        first, usual_rounds, engine.stepper.max_rounds = None, engine.stepper.max_rounds, 1
        for _ in work.run(streamed=job.streamed, show_progress=False):
            if first is None and work.generated:
                first, engine.stepper.max_rounds = mark(), usual_rounds
                on_first()
        last = mark()
        if error := next((sequence.error for sequence in sequences if sequence.error), None):
            raise JspecError(error)
        assert first is not None
        return Run(
            [list(sequence.tokens[sequence.prompt_length :]) for sequence in sequences],
            first,
            last,
            sum(sequence.speculation.rounds for sequence in sequences),
            engine.runner.compile_seconds - compiled,
        )

    def trace(self, job: Job, folder: Path) -> float | None:
        """Run under the profiler. Returns the share of decoding for which the device was idle."""
        with tracing(folder):
            self.run(job, mark_decoding)
        return idle_share(folder)

    def memory(self) -> dict[str, int]:
        parts, stats = self._plan.memory.parts, self._plan.hardware.device.memory_stats()
        return {
            "weights": parts["target weights"] + parts["drafter weights"],
            "cache": parts["target cache"] + parts.get("target state", 0) + parts["drafter cache"],
            "peak": stats["peak_bytes_in_use"] if stats else peak_resident(),
            "in_use": stats["bytes_in_use"] if stats else psutil.Process().memory_info().rss,
            "planned": self._plan.memory.total,
        }

    def next_logprobs(self, tokens: list[int]) -> dict[int, float]:
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=20)
        [result] = self._llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
        [entries] = result.outputs[0].logprobs or [{}]
        return {token: entry.logprob for token, entry in entries.items()}

    def _params(self, request: Request) -> SamplingParams:
        return SamplingParams(
            temperature=0,
            max_tokens=request.max_tokens,
            ignore_eos=request.ignore_eos,
            prediction=request.prediction if self._predicted else None,
        )


def _plan_with_random_drafter(config: EngineConfig) -> Plan:
    """It runs the real drafter's programs at the same cost, and is right only by chance."""
    plan = make_plan(config)
    assert plan.drafting.weights is not None
    weights = replace(plan.drafting.weights, checkpoint=None)
    return replace(plan, drafting=replace(plan.drafting, weights=weights, suspects=None))


def _bytes_per_pass(module: nnx.Module) -> int:
    """One token reads a few rows of an untied embedding, and only the experts that it chooses."""
    total = size_of(module)
    for _, part in nnx.iter_modules(module):
        if isinstance(part, Model) and part.lm_head is not None:
            total -= size_of(part.embed_tokens)
        elif isinstance(part, MoE):
            count = part.experts.count
            total -= size_of(part.experts) * (count - part.gate.choices) // count
    return total
