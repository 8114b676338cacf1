"""Beam search. At each step, every beam is a request for one token, found in the prefix cache."""

import functools
import heapq
from collections.abc import Callable, Iterable
from dataclasses import replace

from jspec.api.beams import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
from jspec.api.outputs import Logprob
from jspec.api.sampling_params import SamplingParams
from jspec.engine.request import Request
from jspec.plan import Plan
from jspec.scheduler.sequence import Sequence
from jspec.text.prompts import Prompt
from jspec.utils.console import progress
from jspec.utils.errors import RequestError

Reader = Callable[[], Prompt]
Run = Callable[[Iterable[tuple[Reader, SamplingParams]]], list[Request]]
"""Runs requests to their end."""


class _Search:
    """Of one prompt."""

    def __init__(self, first: Request, params: BeamSearchParams, plan: Plan) -> None:
        self._prompt, self._params, self._tokenizer = first.prompt, params, plan.text.tokenizer
        self._ends = frozenset() if params.ignore_eos else plan.text.end_tokens
        self._limit = min(len(first.prompt.tokens) + params.max_tokens, plan.memory.max_model_len)
        self.beams, self._ended = (
            [BeamSearchSequence(first.prompt.tokens)],
            list[BeamSearchSequence](),
        )
        self._error: str | None = None
        self.extend(first.sequences)

    def prompt_of(self, beam: BeamSearchSequence) -> Prompt:
        return self._prompt._replace(tokens=beam.tokens)

    def extend(self, steps: list[Sequence]) -> None:
        """`steps` has run for each beam."""
        if failed := next((step for step in steps if not step.logprobs), None):
            self._error, self.beams, self._ended = failed.error or "It was cancelled.", [], []
            return
        candidates = [
            (beam.cum_logprob + entry.logprob, beam, token, step.logprobs[0])
            for beam, step in zip(self.beams, steps, strict=True)
            for token, entry in step.logprobs[0].items()
        ]
        self.beams = []
        for candidate in sorted(candidates, key=lambda candidate: -candidate[0]):
            if candidate[2] in self._ends:
                self._ended.append(replace(_longer(*candidate), finish_reason="stop"))
            elif len(self.beams) < self._params.beam_width:
                self.beams.append(_longer(*candidate))
        if self.beams and len(self.beams[0].tokens) == self._limit:
            self._ended += [replace(beam, finish_reason="length") for beam in self.beams]
            self.beams = []
        self._ended = heapq.nlargest(self._params.beam_width, self._ended, key=self._score)

    def output(self) -> BeamSearchOutput:
        if self._tokenizer is None:
            return BeamSearchOutput(self._ended, self._error)
        options = {"skip_special_tokens": self._params.skip_special_tokens}
        beams = [replace(b, text=self._tokenizer.decode(b.tokens, **options)) for b in self._ended]
        return BeamSearchOutput(beams, self._error)

    def _score(self, beam: BeamSearchSequence) -> float:
        return beam.cum_logprob / len(beam.logprobs) ** self._params.length_penalty


def _longer(
    total: float, beam: BeamSearchSequence, token: int, step: dict[int, Logprob]
) -> BeamSearchSequence:
    return BeamSearchSequence([*beam.tokens, token], [*beam.logprobs, step], total)


def search_beams(
    readers: Iterable[Reader],
    params: BeamSearchParams,
    plan: Plan,
    run: Run,
    *,
    at_once: int | None,
    show_progress: bool,
) -> list[BeamSearchOutput]:
    """By default, as many prompts go `at_once` as fill the slots, so that their pages stay."""
    if not isinstance(params, BeamSearchParams):
        raise RequestError("beam_search takes BeamSearchParams(beam_width, max_tokens).")
    if not (at_once is None or (isinstance(at_once, int) and at_once > 0)):
        raise RequestError(f"concurrency_limit is {at_once!r:.80}, but must be at least 1.")
    count = 2 * (params := replace(params)).beam_width  # As in vLLM, since some may be end tokens.
    if min(count, plan.target.vocab_size) > plan.settings.sampling.max_logprobs:
        raise RequestError(
            f"beam_width={params.beam_width} needs {count} logprobs at each step. Lower it, or "
            f"create the LLM with max_logprobs={count}."
        )
    step = SamplingParams(max_tokens=1, temperature=0, logprobs=count, detokenize=False)
    firsts = run((functools.partial(_scored, read), step) for read in readers)
    searches = [_Search(first, params, plan) for first in firsts]

    size = at_once or max(plan.memory.layout.num_slots // params.beam_width, 1)
    starts = range(0, len(searches), size)
    for start in progress("Searching", show=show_progress, iterable=starts):
        while going := [search for search in searches[start : start + size] if search.beams]:
            prompts = (functools.partial(s.prompt_of, beam) for s in going for beam in s.beams)
            requests = iter(run((read, step) for read in prompts))
            for search in going:
                search.extend([next(requests).sequences[0] for _ in search.beams])
    return [search.output() for search in searches]


def _scored(read: Reader) -> Prompt:
    prompt = read()
    return prompt._replace(scored_from=len(prompt.tokens))
