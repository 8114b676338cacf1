"""Which program runs a piece of work: how many rows it has, and how many drafts it makes.

Compiling takes longer than many a job. So a program that is there already is used in place of the
one that fits, until the time lost that way would have paid for compiling it.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jspec.decode.burst import burst
from jspec.decode.prefill import catch_up, prefill
from jspec.decode.state import StepFlags
from jspec.drafters import Drafter
from jspec.engine.draft_control import Choice, DraftControl
from jspec.executor.compiler import Compiler, ProgramKey
from jspec.executor.inputs import prediction_width
from jspec.executor.sampling_inputs import sampling_flags
from jspec.plan import Plan
from jspec.sampling.state import SamplingFlags
from jspec.scheduler.sequence import Sequence
from jspec.utils.console import notice

# Reading the weights takes about as long as multiplying this many tokens by them.
_FREE_TOKENS, _FREE_TOKENS_ON_CPU = 128, 4
_LEAST_PASS, _LEAST_PASS_ON_CPU = 256, 32  # Tokens. A smaller pass is hardly faster.
_LEAST_DRAFT_COST = 0.15
_SMALL_PASS_LOSS = 0.25  # The most that reading the weights more often is taken to cost.


class Shape(NamedTuple):
    program: ProgramKey
    fitting: ProgramKey
    """The one with as many rows as the work needs, whether or not it is compiled."""


class BurstShape(NamedTuple):
    shape: Shape
    choice: Choice
    control: DraftControl

    @property
    def program(self) -> ProgramKey:
        return self.shape.program


def burst_rows(sequences: int, most: int) -> int:
    """Rounded up to a power of two, so that few programs are compiled."""
    return min(1 << (sequences - 1).bit_length(), most)


def pass_rows(pieces: int, least: int, most: int) -> int:
    """Likewise, but rounded down if over a quarter would be padding. The next pass has the rest.

    A short prompt would lose most by a second pass, so it has sizes in between.
    """
    if least < pieces <= min(6, most):
        return min(6 if pieces == 5 else pieces, most)
    rows = burst_rows(max(pieces, least), most)
    return 1 << pieces.bit_length() - 1 if least < pieces < 0.75 * rows else rows


def draft_lengths(most: int) -> tuple[int, ...]:
    return tuple(sorted({0, most // 4 * (most >= 8), most // 2, most}))


class Buckets:
    def __init__(self, plan: Plan, compiler: Compiler) -> None:
        self._plan, self._memory, self._compiler = plan, plan.memory, compiler
        on_cpu, parts = plan.hardware.platform == "cpu", plan.memory.parts
        self._least_pieces = (_LEAST_PASS_ON_CPU if on_cpu else _LEAST_PASS) // self._width
        draft_cost = max(parts["drafter weights"] / parts["target weights"], _LEAST_DRAFT_COST)
        self._controls: dict[StepFlags, DraftControl] = defaultdict(
            lambda: DraftControl(_FREE_TOKENS_ON_CPU if on_cpu else _FREE_TOKENS, draft_cost)
        )
        self._lost: dict[ProgramKey, float] = defaultdict(float)
        self.stand_ins = True
        """Whether a program may stand in for the one that fits. That would skew a comparison."""

    def for_pass(self, function: Callable[..., Any], pieces: int, logprobs: bool = False) -> Shape:
        fitting = self._pass(function, pieces, logprobs)
        others = [
            p.rows for p in self._compiler.started if p._replace(rows=fitting.rows) == fitting
        ]
        return Shape(fitting._replace(rows=self._rows(fitting, others)), fitting)

    def for_burst(self, batches: list[list[Sequence]]) -> BurstShape:
        """Asking changes nothing."""
        sequences, size = list(itertools.chain(*batches)), max(map(len, batches))
        features, started = self._features(sequences), self._compiler.started
        fitting = ProgramKey(burst, burst_rows(size, self._memory.layout.num_slots), features)
        lengths = self._lengths(sequences, size, features)
        others = [
            rows
            for function, rows, settings in started
            if function is burst and rows >= size and settings in lengths.values()
            if rows * (max(lengths) + 1) <= self._memory.round_tokens or rows == fitting.rows
        ]
        rows, control = self._rows(fitting, others), self._controls[features]
        programs = {
            drafts: ProgramKey(burst, rows, settings) for drafts, settings in lengths.items()
        }
        choice = control.choose(
            rows,
            list(programs),
            drafting=sum(s.params.speculate for s in sequences) / len(sequences),
            price=lambda drafts: self._compiler.price(programs[drafts]),
            unread=self._unread(sequences),
            predicted=features.prediction_width > 0,
        )
        return BurstShape(Shape(programs[choice.drafts], fitting), choice, control)

    def record(self, shape: Shape, seconds: float) -> None:
        self._lost[shape.fitting] += seconds * _loss(shape.program.rows, shape.fitting.rows)

    def first_programs(self) -> list[ProgramKey]:
        """Passes that suit a short prompt, and will do for any."""
        return [self._pass(function, 2 * self._least_pieces) for function in self._passes]

    def all_programs(self, kinds: list[Sequence], sizes: Iterable[int]) -> Iterator[ProgramKey]:
        """For batches of these `sizes`, of sequences like these in any mixture."""
        for function, pieces in itertools.product(self._passes, range(self._most_pieces)):
            yield self._pass(function, pieces + 1)
            if function is prefill and any(s.prompt_logprobs for s in kinds):
                yield self._pass(function, pieces + 1, logprobs=True)
        mixtures: dict[Any, list[Sequence]] = {}
        for sequence in kinds:
            for mixture in [[sequence], *([*known, sequence] for known in mixtures.values())]:
                drafting = any(s.params.speculate for s in mixture)
                mixtures[self._features(mixture), drafting, self._is_pinned(mixture)] = mixture
        for size, ((features, *_), mixture) in itertools.product(sizes, mixtures.items()):
            rows = burst_rows(size, self._memory.layout.num_slots)
            for settings in self._lengths(mixture, size, features).values():
                program = ProgramKey(burst, rows, settings)
                yield from filter(None, (program, program.drafting))

    @property
    def _width(self) -> int:
        return self._memory.chunk_width

    @property
    def _most_pieces(self) -> int:
        return self._memory.max_prefill_tokens // self._width

    @functools.cached_property
    def _passes(self) -> list[Callable[..., Any]]:
        return [prefill, catch_up] if self._plan.settings.deferred_prefill else [prefill]

    def _pass(
        self, function: Callable[..., Any], pieces: int, logprobs: bool = False
    ) -> ProgramKey:
        base = self._plan.settings
        settings = StepFlags(
            base.kernels,
            sampling=SamplingFlags(logprobs=logprobs),
            deferred_prefill=base.deferred_prefill,
        )
        return ProgramKey(
            function, pass_rows(pieces, self._least_pieces, self._most_pieces), settings
        )

    def _rows(self, fitting: ProgramKey, others: list[int]) -> int:
        nearest = min(others, key=lambda rows: _loss(rows, fitting.rows), default=0)
        worth_it = self._lost[fitting] >= self._compiler.price(ProgramKey(fitting.function))
        return fitting.rows if worth_it or not (nearest and self.stand_ins) else nearest

    def _unread(self, sequences: list[Sequence]) -> int:
        """Answers are left out: they could grow faster than a probe saves up, and bar it."""
        if not self._plan.settings.deferred_prefill:
            return 0
        return sum(max(s.prompt_length - s.observed, 0) for s in sequences if s.params.speculate)

    def _features(self, sequences: list[Sequence]) -> StepFlags:
        width = prediction_width(sequences, self._memory.max_predicted_tokens)
        base = self._plan.settings
        return replace(
            base, sampling=sampling_flags(sequences, base.sampling), prediction_width=width
        )

    def _lengths(
        self, sequences: list[Sequence], size: int, features: StepFlags
    ) -> dict[int, StepFlags]:
        """By number of drafts. With none, predictions are left out."""
        width = features.prediction_width
        return {
            drafts: replace(features, num_drafts=drafts, prediction_width=width * (drafts > 0))
            for drafts in self._drafts(sequences, size, predicted=width > 0)
        }

    def _drafts(self, sequences: list[Sequence], size: int, *, predicted: bool) -> tuple[int, ...]:
        speculative, most = self._plan.config.speculative_config, self._plan.settings.num_drafts
        rows = burst_rows(size, self._memory.layout.num_slots)
        if predicted and not (most := self._memory.drafts_with_predictions(rows)):
            notice(
                f"Predictions rest in batches of {rows} rows, whose drafts would need more memory "
                'than is planned. Lower max_num_seqs, or set speculative_config={"method": '
                '"suffix"} to plan for them.'
            )
        if speculative is not None:
            most = speculative.drafts_for_batch(size, most)
        if not (most and any(s.params.speculate for s in sequences)):
            return (0,)
        if self._is_pinned(sequences):
            return (most,)
        # A user's drafter may be written for just the number of drafts that they asked for.
        is_users = speculative is not None and isinstance(speculative.model, Drafter)
        return (0, most) if predicted or is_users else draft_lengths(most)

    def _is_pinned(self, sequences: list[Sequence]) -> bool:
        """Unless its noise is coupled, a sample depends on the lengths, and so could not repeat."""
        config = self._plan.config
        if config.speculative_config is not None and not config.speculative_config.adapts:
            return True
        return config.seed is not None and any(
            s.params.temperature and not s.coupled for s in sequences
        )


def _loss(rows: int, fitting: int) -> float:
    """The share of its time that a program may lose to one that fits."""
    return 1 - fitting / rows if rows > fitting else _SMALL_PASS_LOSS * (1 - rows / fitting)
