"""Which program runs the next step.

Nothing waits for the compiler if it can be helped. The program that fits the work is compiled in
the background, and until then the work is padded or split to fit one that is ready. The first to be
compiled can run anything: it prefills and decodes, with any options.
"""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jspec.decode.burst import burst
from jspec.decode.state import StepFlags
from jspec.engine.buckets import Buckets
from jspec.engine.draft_control import PLAIN, Budget, Choice, Conditions, DraftControl, Ratios
from jspec.engine.draft_lengths import DraftLengths
from jspec.executor.compiler import Compiler, ProgramKey
from jspec.executor.sampling_inputs import sampling_flags
from jspec.models import Model
from jspec.plan import Plan
from jspec.scheduler.sequence import Sequence

_LEAST_DRAFT_COST, _MOST_GUESSED_COST = 0.15, 0.5
_MOST_MISSED = 4
_BESIDE_STREAMS = 4  # Times the least pass: the most that a stream is made to wait for.


class Work(NamedTuple):
    """What could run next. The lists have an entry for each replica."""

    running: list[list[Sequence]]
    decoding: list[list[Sequence]]
    lacking: list[list[int]]
    """The tokens that each prompt has yet to prefill."""
    lockstep: bool = False
    """Grammars are to see the drafts of each round, for which all rows wait."""

    @property
    def prefills(self) -> bool:
        return any(self.lacking)

    @property
    def size(self) -> int:
        return max(map(len, self.decoding))

    def may_draft(self, sequence: Sequence) -> bool:
        return sequence.params.speculate and (self.lockstep or not sequence.grammar)


class Dispatch(NamedTuple):
    program: ProgramKey
    choice: Choice
    control: DraftControl
    wishes: list[ProgramKey]
    """What would suit the work better, or is likely to be needed next."""


class Dispatcher:
    waits = False
    """Always run the program that fits, as a comparison of speeds must."""

    def __init__(self, plan: Plan, compiler: Compiler, ratios: Ratios | None = None) -> None:
        self._plan, self._compiler = plan, compiler
        self._buckets, self._lengths = Buckets(plan), DraftLengths(plan)
        parts = plan.memory.parts
        draft_cost = max(parts["drafter weights"] / parts["target weights"], _LEAST_DRAFT_COST)
        if not isinstance(plan.drafting.module, Model):  # It may read little of its weights.
            draft_cost = min(draft_cost, _MOST_GUESSED_COST)
        self._controls: dict[Any, DraftControl] = defaultdict(
            lambda: DraftControl(self._buckets.free_tokens, draft_cost)
        )
        for sampled in False, True:  # Predictions and grammars have costs of their own.
            control = DraftControl(self._buckets.free_tokens, draft_cost, ratios)
            self._controls[sampled, False, False] = control
        self._has_decoded, self._missed = False, deque[ProgramKey](maxlen=_MOST_MISSED)
        """What recent prompts would have liked, except the first: it may be the only one."""

    def choose(self, work: Work) -> Dispatch:
        sequences = list(itertools.chain(*work.running))
        control = self._controls[_kind(sequences)]
        size = max(map(len, work.running)) if work.prefills else work.size
        variants = self._variants(sequences, size, work.lockstep)
        rows = self._buckets.rows(size)
        likely = control.likely(rows, list(variants), _is_predicted(sequences))
        fitting = {
            k: self._buckets.burst(size, variants[k]) for k in sorted(variants, key=_urgency)
        }
        ready, wanted = self._ready(sequences, size, variants), None
        if work.prefills:
            packed = _chains(self._variants(sequences, size, False))
            drafts = max(packed) if likely.drafts and work.size else min(packed)
            wanted = self._cheapest(self._buckets.packed(size, packed[drafts]), work)
            others = [p for p in ready if p.capacity.tokens and not p.given_drafts]
            alike = [p for p in others if p.settings == wanted.settings]
            program = self._cheapest(alike or others or [wanted], work)
            choice = Choice(_budget(program))
            if self._has_decoded and program != wanted and wanted not in self._missed:
                self._missed.append(wanted)
        else:
            self._has_decoded = True
            if self._lengths.is_pinned(sequences):  # The user has said which it is to be.
                ready = [p for p in ready if p.is_tree == bool(likely.nodes)]
            options = self._options(work, fitting, ready, control) or {likely: fitting[likely]}
            choice = control.choose(
                self.conditions(next(iter(options.values()))),
                sorted(options),
                drafting=sum(map(work.may_draft, sequences)) / len(sequences),
                unread=self._unread(sequences),
                predicted=_is_predicted(sequences),
            )
            program = options[choice.budget]
            if program.is_tree and self._lengths.gives_up_trees(self._compiler.error(program)):
                return self.choose(work)
        wishes = [] if self.waits else self._wishes(fitting, likely, control, wanted)
        return Dispatch(program, choice, control, wishes)

    def conditions(self, program: ProgramKey) -> Conditions:
        return Conditions(
            program.capacity.rows, program.capacity.tokens, not self._compiler.is_idle
        )

    def catch_up(self, lacking: list[list[int]]) -> tuple[ProgramKey, list[ProgramKey]]:
        """The program with which the drafter reads so many tokens, and a wish for a better one."""
        work, programs = Work([], [[]] * len(lacking), lacking), self._buckets.catch_ups
        wanted, done = self._cheapest(programs, work), () if self.waits else self._compiler.done
        return self._cheapest([p for p in programs if p in done] or [wanted], work), [wanted]

    def first_programs(self) -> list[ProgramKey]:
        """One that can run anything, and then those for a single request."""
        greedy = Sequence(tokens=[0], prompt_length=1, max_length=2)
        greedy.params.temperature = 0
        first = self.choose(Work([[greedy]], [[]], [[1]]))
        return list(dict.fromkeys([first.program, *first.wishes]))

    def all_programs(self, kinds: list[Sequence], sizes: Iterable[int]) -> Iterator[ProgramKey]:
        """For batches of these `sizes`, of sequences like these in any mixture."""
        yield from self._buckets.catch_ups
        mixtures: dict[Any, list[Sequence]] = {}
        for sequence in kinds:
            for mixture in [[sequence], *([*known, sequence] for known in mixtures.values())]:
                variants = self._variants(mixture, 1, _has_grammar(mixture))
                mixtures[*variants.values(), *self._variants(mixture, 1, False).values()] = mixture
        for size, mixture in itertools.product(sizes, mixtures.values()):
            for lockstep in {False, _has_grammar(mixture)}:
                for flags in self._variants(mixture, size, lockstep).values():
                    yield from self._buckets.burst(size, flags).parts
            packed = _chains(self._variants(mixture, size, False))
            for drafts in min(packed), max(packed) if size > 1 else min(packed):
                yield from self._buckets.packed(size, packed[drafts])

    def _wishes(
        self,
        fitting: dict[Budget, ProgramKey],
        likely: Budget,
        control: DraftControl,
        prefill: ProgramKey | None,
    ) -> list[ProgramKey]:
        """On a CPU compiling takes a core, so a short job goes without what promises little."""
        is_thrifty = self._plan.hardware.platform == "cpu" and not control.is_long_job
        urgent, spare = list[ProgramKey](), list[ProgramKey]()
        for budget, program in fitting.items():
            if budget in (PLAIN, likely):
                urgent += self._needs(program)
            elif not is_thrifty or control.may_pay(program.capacity.rows, budget, likely):
                spare += self._needs(program)
        missed = sorted(self._missed, key=_rank, reverse=True)  # A larger one may do for the next.
        wishes = [*urgent, *missed, *spare, *([prefill] if prefill else [])]
        known = [*self._compiler.started, *self._missed] if is_thrifty else []
        return [p for p in wishes if not any(_nearly_fits(other, p) for other in known)]

    def _variants(
        self, sequences: list[Sequence], size: int, lockstep: bool
    ) -> dict[Budget, StepFlags]:
        """Without drafts, predictions and grammars need nothing special."""
        base, predicted = self._plan.settings, _is_predicted(sequences)
        base = replace(base, sampling=sampling_flags(sequences, base.sampling))
        drafting = replace(base, predictions=predicted, given_drafts=lockstep)
        budgets = self._lengths.allowed(sequences, size, self._buckets.rows(size), predicted)
        return {k: _within(k, drafting if k.drafts else base) for k in budgets}

    def _needs(self, program: ProgramKey) -> list[ProgramKey]:
        return [*program.parts, *self._buckets.catch_ups[: bool(program.capacity.drafts)]]

    def _ready(
        self, sequences: list[Sequence], size: int, variants: dict[Budget, StepFlags]
    ) -> list[ProgramKey]:
        """The programs that could run these now, or else those on their way that can run anything.

        Predictions and grammars can do without programs of their own, only more slowly.
        """
        allowed = {*variants.values(), *_chains(variants).values()}
        if not self._lengths.shapes_text(sequences):
            plain = replace(next(iter(allowed)), predictions=False, given_drafts=False)
            budgets = self._lengths.allowed(sequences, size, self._buckets.rows(size), False)
            usual = {budget: _within(budget, plain) for budget in budgets}
            allowed |= {*usual.values(), *_chains(usual).values()}
        allowed |= {replace(flags, given_drafts=False) for flags in allowed}
        started, done = () if self.waits else self._compiler.started, self._compiler.done
        trees = {replace(flags, num_nodes=0) for flags in allowed if flags.num_nodes}

        def serves(program: ProgramKey) -> bool:
            """A tree of any size does for another."""
            if program.settings is None or not program.is_tree:
                return program.settings in allowed
            return replace(program.settings, num_nodes=0) in trees

        bursts = sorted((p for p in started if p.function is burst and serves(p)), key=_rank)
        return [p for p in bursts if done.issuperset(self._needs(p))] or [
            p for p in bursts if p.capacity.tokens
        ]

    def _options(
        self,
        work: Work,
        fitting: dict[Budget, ProgramKey],
        ready: list[ProgramKey],
        control: DraftControl,
    ) -> dict[Budget, ProgramKey]:
        """The programs to choose from. They have the same rows and tokens."""
        if self.waits or not ready:
            return fitting if self.waits else {}

        def shape(program: ProgramKey) -> tuple[int, int]:
            return program.capacity.rows, program.capacity.tokens

        def cost(program: ProgramKey) -> tuple[bool, float]:
            tokens = control.tokens(_budget(program))
            fits = shape(program) in map(shape, fitting.values())
            return not fits, self._buckets.round_cost(program.capacity, work.size) / tokens

        best = shape(min(ready, key=cost))
        options = {_budget(p): p for p in ready if shape(p) == best}  # The last wins.
        return {k: program for k, program in options.items() if k in fitting} or options

    def _cheapest(self, programs: Collection[ProgramKey], work: Work) -> ProgramKey:
        """For a pass of prefill."""
        streams = any(s.streamed for s in itertools.chain(*work.decoding))
        longest = _BESIDE_STREAMS * self._buckets.least_pass
        sizes = [program.capacity.tokens for program in programs]

        def cost(program: ProgramKey) -> tuple[float, ...]:
            capacity = program.capacity
            each = functools.partial(self._buckets.prefill_cost, capacity, sizes)
            too_long = max(capacity.tokens - longest, 0) * streams
            left_out = max(map(len, work.running), default=0) - capacity.rows
            return too_long, max(left_out, 0), max(map(each, work.lacking, map(len, work.decoding)))

        return min(programs, key=cost)

    def _unread(self, sequences: list[Sequence]) -> int:
        """Answers are left out: they could grow faster than a probe saves up, and bar it."""
        if not self._plan.settings.deferred_prefill:
            return 0
        return sum(max(s.prompt_length - s.observed, 0) for s in sequences if s.params.speculate)


def _budget(program: ProgramKey) -> Budget:
    assert program.settings is not None
    return Budget(program.settings.num_drafts, program.settings.num_nodes)


def _within(budget: Budget, flags: StepFlags) -> StepFlags:
    return replace(flags, num_drafts=budget.drafts, num_nodes=budget.nodes)


def _chains(variants: dict[Budget, StepFlags]) -> dict[Budget, StepFlags]:
    """A pass that also prefills has no width to spare for a tree."""
    return {Budget(k.drafts): replace(flags, num_nodes=0) for k, flags in variants.items()}


def _urgency(budget: Budget) -> tuple[bool, int, int]:
    """Plain decoding compiles soonest, and so comes first. Trees come last."""
    return budget.drafts > 0, budget.nodes, -budget.drafts


def _nearly_fits(larger: ProgramKey, wanted: ProgramKey) -> bool:
    """It does the same, with at most a third of its tokens as padding."""
    if not (wanted.capacity.tokens < larger.capacity.tokens <= wanted.capacity.tokens * 3 / 2):
        return False
    return (larger.settings, larger.capacity.rows) == (wanted.settings, wanted.capacity.rows)


def _is_predicted(sequences: list[Sequence]) -> bool:
    return any(sequence.prediction for sequence in sequences)


def _has_grammar(sequences: list[Sequence]) -> bool:
    return any(sequence.grammar for sequence in sequences)


def _kind(sequences: list[Sequence]) -> tuple[bool, ...]:
    """Batches of one kind share what is known of their costs and their acceptance."""
    sampled = any(sequence.params.temperature for sequence in sequences)
    return sampled, _is_predicted(sequences), _has_grammar(sequences)


def _rank(program: ProgramKey) -> tuple[Any, ...]:
    return program.capacity, program.settings and program.settings.predictions, program.given_drafts
