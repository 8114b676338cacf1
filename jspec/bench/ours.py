"""jspec as a contender."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from flax import nnx

from jspec.api.config import EngineConfig
from jspec.api.sampling_params import SamplingParams
from jspec.bench.backend import Contender, Job, Mark, Request, Run, peak_resident
from jspec.bench.trace import idle_share, mark_decoding, tracing
from jspec.drafters.dflash import DFlash
from jspec.drafters.medusa import Medusa
from jspec.engine import call
from jspec.engine.engine import Engine
from jspec.engine.request import make_sequences
from jspec.layers import MoE
from jspec.loader.hf import keep_torch_out
from jspec.models import Model
from jspec.plan import Plan, make_plan
from jspec.plan.forms import Forms
from jspec.plan.memory import size_of
from jspec.text.prompts import Prompt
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
        plan = make_plan(EngineConfig.from_keywords(keywords))
        self._engine = Engine(_with_random_drafter(plan) if wrong else plan, bursts=not one_round)
        self._plan, self._predicted, self._entropy = plan, predicted, plan.config.entropy()
        self._target_bytes = _bytes_per_pass(plan.target)
        self._drafter_bytes = _bytes_per_pass(plan.drafting.drafter)

    def warm_up(self, jobs: list[Job]) -> None:
        """A batch shrinks as its requests end, so every smaller size is compiled too."""
        rows = min(max(len(job.requests) for job in jobs), self.max_num_seqs())
        params = self._params(jobs[0].requests[0])
        kinds = make_sequences(Prompt(None, [0]), params, self._plan, self._entropy)
        self._engine.warm_up(kinds, range(1, rows + 1), show_progress=True)
        super().warm_up(jobs)

    def max_num_seqs(self) -> int:
        return self._plan.memory.layout.num_slots

    def is_compiling(self) -> bool:
        return self._engine.is_compiling

    def run(self, job: Job, on_first: Callable[[], None] = lambda: None) -> Run:
        """Takes the steps of `LLM.stream` or `LLM.generate`, and notes the first tokens' time."""
        engine, compiled, began = self._engine, self._engine.compile_seconds, time.perf_counter()
        work = self._submit([(request.prompt, self._params(request)) for request in job.requests])
        sequences = [sequence for request in work.requests for sequence in request.sequences]
        admitted = sequences[: self.max_num_seqs()]

        def mark() -> Mark:
            seconds = time.perf_counter() - began - (engine.compile_seconds - compiled)
            longest = max((s.speculation for s in sequences), key=lambda s: s.rounds)
            at_once = isinstance(self._plan.drafting.module, DFlash | Medusa)
            passes = sum(longest.drafted_by_position[:1]) if at_once else longest.drafted
            read = longest.rounds * self._target_bytes + passes * self._drafter_bytes
            return Mark(seconds, work.generated, longest.rounds, read)

        first = None
        for _ in work.run(streamed=job.streamed, show_progress=False):
            if first is None and all(sequence.generated for sequence in admitted):
                first = mark()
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
            engine.compile_seconds - compiled,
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
            "planned": self._plan.memory.total + Forms(self._plan).process_bytes,
        }

    def next_logprobs(self, tokens: list[int]) -> dict[int, float]:
        work = self._submit([(tokens, SamplingParams(temperature=0, max_tokens=1, logprobs=20))])
        for _ in work.run(streamed=False, show_progress=False):
            pass
        [entries] = work.results()[0].outputs[0].logprobs or [{}]
        return {token: entry.logprob for token, entry in entries.items()}

    def _submit(self, requests: list[tuple[list[int], SamplingParams]]) -> call.Job:
        inputs = [(partial(Prompt, None, tokens), params) for tokens, params in requests]
        return call.Job(self._engine, inputs, self._entropy)

    def _params(self, request: Request) -> SamplingParams:
        return SamplingParams(
            temperature=0,
            max_tokens=request.max_tokens,
            ignore_eos=request.ignore_eos,
            prediction=request.prediction if self._predicted else None,
        )


def _with_random_drafter(plan: Plan) -> Plan:
    """It runs the real drafter's programs at the same cost, and is right only by chance."""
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
