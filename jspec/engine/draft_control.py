"""How many drafts a burst should make: the number that has lately given most tokens per second.

Each length's cost is timed, and its yield follows from acceptance by position. Neither is known
unless that length runs now and then. So while the best one runs, each other saves up a small share
of the time, and is probed once its savings cover what that could lose. A probe is then charged what
it did lose, so one that pays is repeated at once, and together they never cost more than the share.

A length that was never timed also saves whatever it is guessed to gain. Plain decoding and a new
drafter are timed at once, so a drafter that cannot pay is dropped within the first rounds.

One that was tried, and would lose even with every draft accepted, saves only the smallest share.

A tree is one more length. Its yield is known as a multiple of the chain's, which its trunk shows.

What a length cost against plain decoding in an earlier process stands in until it is timed again.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jspec.api.config.speculative import MAX_DRAFTS
from jspec.decode.burst import MAX_ROUNDS

_HALF_LIFE = 24  # Rounds, of what is known about acceptance.
_TIMINGS = 3  # Their median shrugs off one slow spell.
_PROBE_SECONDS = 0.05  # In a shorter burst, launching would hide the cost of a round.
# Only a longer length can show that acceptance has recovered. Others are just timed again.
_EAGER_SHARE, _IDLE_SHARE = 0.02, 0.0025
_GAIN_PER_DOUBLING = 0.12  # A guess at the share of drafts that twice the nodes add.
_GUESS_WEIGHT = 8  # That guess counts as so many rounds.
_MARGIN = 1.1  # By which a length that was never timed must promise to win.
_PATIENCE = 60  # Seconds of decoding, before programs that promise little are compiled.


class Budget(NamedTuple):
    """What a round may draft: a chain of `drafts`, or a tree of that depth with `nodes`."""

    drafts: int
    nodes: int = 0

    @property
    def size(self) -> int:
        return self.nodes or self.drafts


PLAIN = Budget(0)
Ratios = dict[tuple[int, Budget], float]
"""By rows and budget: the cost of a round, in plain rounds."""


class Acceptance:
    """Recent counts, by position, of the drafts that were reached and of those that were kept."""

    def __init__(self) -> None:
        self._reached, self._kept = np.zeros((2, MAX_DRAFTS))
        self._reached[0], self._kept[0] = 4, 3  # A new drafter is trusted for a few rounds.
        self.is_known = False

    def add(
        self,
        accepted: Int[np.ndarray, " samples"],
        drafted: Int[np.ndarray, " samples"],
        rounds: int,
    ) -> None:
        fading = min(max(0.5 ** (rounds / _HALF_LIFE), 2 / self._reached[0]), 1)
        self._reached *= fading
        self._kept *= fading
        self._reached += (np.minimum(accepted + 1, drafted)[:, None] > np.arange(MAX_DRAFTS)).sum(0)
        self._kept += (accepted[:, None] > np.arange(MAX_DRAFTS)).sum(0)
        self.is_known |= bool(drafted.any())

    def expected(self, drafts: int) -> float:
        """Drafts accepted per round. A position seldom reached is taken to be like the last."""
        rate, survival, total = self._kept[0] / self._reached[0], 1.0, 0.0
        for reached, kept in zip(self._reached[:drafts], self._kept, strict=False):
            rate = (kept + 2 * rate) / (reached + 2)
            survival *= rate
            total += survival
        return float(total)


class Conditions(NamedTuple):
    """Rounds are compared only with others that ran under the same."""

    rows: int
    tokens: int = 0
    """The size of the program, if it is one that can also prefill."""
    compiling: bool = False


class Choice(NamedTuple):
    budget: Budget
    conditions: Conditions | None = None
    probe_rounds: int = 0
    """How long the burst may be, if it is a probe."""
    speed: float = 0.0
    """Tokens per row and second, at the best length."""
    shares: Mapping[Budget, float] = {}
    """Of the burst's time, what each other length saves."""
    stake: float = 0.0
    """The savings that a probe spends."""

    @property
    def drafts(self) -> int:
        return self.budget.drafts


class DraftControl:
    """`free_tokens` and `draft_cost` serve only to guess at lengths that were never timed.

    A pass of the target is taken to cost its tokens plus `free_tokens`, and each draft to add
    `draft_cost` of that. `ratios` are better guesses, and it keeps them up to date.
    """

    def __init__(self, free_tokens: int, draft_cost: float, ratios: Ratios | None = None) -> None:
        self._ratios, self._seconds = {} if ratios is None else ratios, 0.0
        self._free_tokens, self._draft_cost = free_tokens, draft_cost
        self._acceptance, self._tried = Acceptance(), set[tuple[int, Budget]]()
        self._timings: dict[tuple[Conditions, Budget], deque[float]] = defaultdict(
            lambda: deque(maxlen=_TIMINGS)
        )
        self._savings: dict[tuple[Conditions, Budget], float] = defaultdict(float)
        self._yields: dict[Budget, np.ndarray] = defaultdict(lambda: np.zeros(2))
        """For each tree: its recent tokens, and those that a chain was expected to give."""

    def tokens(self, budget: Budget, drafting: float = 1) -> float:
        """Per row and round, if that share of the rows draft."""
        accepted = self._acceptance.expected(budget.drafts)
        if budget.nodes:
            gain = 1 + _GAIN_PER_DOUBLING * math.log2(1 + budget.nodes / budget.drafts)
            guess = np.array([1 + gain * accepted, 1 + accepted])
            tree, chain = self._yields[budget] + _GUESS_WEIGHT * guess
            accepted = min((1 + accepted) * tree / chain - 1, budget.drafts)
        return 1 + drafting * accepted

    def likely(self, rows: int, budgets: Sequence[Budget], predicted: bool = False) -> Budget:
        """The one that seems best, going by timings only if there are some to compare."""
        for compiling in False, True:
            if len(costs := self._costs(Conditions(rows, 0, compiling), budgets)) > 1:
                return max(costs, key=lambda k: self.tokens(k) / costs[k])
        if len(costs := self._remembered(rows, budgets)) > 1:
            return max(costs, key=lambda k: self.tokens(k) / costs[k])
        # The longest shows most of a new drafter, but is dear unless its width is free.
        # A prediction is the user's word that it will pay.
        longest = max(budgets, key=lambda k: (k.drafts, -k.nodes))
        is_free = predicted or rows * (longest.size + 1) <= self._free_tokens
        if is_free and not self._acceptance.is_known:
            return longest
        if is_free or rows > self._free_tokens:
            return max(budgets, key=lambda k: self.tokens(k) / self._work(rows, k))
        # A new drafter gets its trial at once, unless it is so large that no draft promises to pay.
        one = Budget(1)
        is_due = not self._acceptance.is_known and self.tokens(one) > self._drafting(one)
        tried = [k for k in budgets if k.drafts or not is_due] or budgets
        return max(tried, key=lambda k: self.tokens(k) / self._work(rows, k) / self._drafting(k))

    @property
    def is_long_job(self) -> bool:
        return self._seconds > _PATIENCE

    def may_pay(self, rows: int, budget: Budget, likely: Budget = PLAIN) -> bool:
        """Whether it promises to be the best, if each draft costs what it did at another length.

        With no such cost, it waits for that of the `likely` one.
        """
        known = {k: ratio for (own, k), ratio in self._ratios.items() if own == rows and k.drafts}
        if not known:
            return not likely.drafts and self.tokens(budget) >= self._drafting(budget)
        near = min(known, key=lambda k: abs(k.size - budget.size))
        cost = 1 + max(known[near] - 1, 0) * budget.size / near.size
        others = (self.tokens(k) / ratio for k, ratio in known.items() if k != budget)
        return self.tokens(budget) / cost >= max([1, *others]) * (1 if near == budget else _MARGIN)

    def choose(
        self,
        conditions: Conditions,
        budgets: Sequence[Budget],
        drafting: float,
        unread: int = 0,
        predicted: bool = False,
    ) -> Choice:
        """`drafting` is the share of rows that draft. `budgets` ascend. Asking changes nothing.

        `unread` counts the prompts' tokens that a resting drafter would first have to read.
        """
        if not (costs := self._costs(conditions, budgets)):
            first = self.likely(conditions.rows, budgets, predicted) if drafting else budgets[0]
            return Choice(first, conditions)

        tokens = {k: self.tokens(k, drafting) for k in budgets}
        work = {k: self._work(conditions.rows, k) for k in budgets}
        best = max(costs, key=lambda k: tokens[k] / costs[k])
        speed, shares = tokens[best] / costs[best], {}
        if PLAIN in budgets and PLAIN not in costs:
            return Choice(PLAIN, conditions, 1, speed)
        if drafting and not self._acceptance.is_known:
            new = self.likely(conditions.rows, budgets, predicted)
            if new not in self._timed(conditions, budgets):
                return Choice(new, conditions, 1, speed)
        longer = min((k for k in budgets if k > best), default=None)
        rounds = min(max(int(_PROBE_SECONDS / costs[best]), 1), MAX_ROUNDS)
        waking = 0.0 if best.drafts else unread * self._draft_cost * costs[best] / work[best]
        for k in (k for k in budgets if k != best):
            timings = len(self._timings[conditions, k])
            shares[k] = _EAGER_SHARE if k == longer or timings < _TIMINGS else _IDLE_SHARE
            guess = costs[best] * work[k] / work[best] / self._drafting(best)
            is_hopeless = speed * costs.get(k, guess * self._drafting(k)) >= k.drafts + 1
            if k not in costs:
                costs[k] = guess * self._drafting(min(k, best))
                shares[k] = max(shares[k], 1 - speed * costs[k] / tokens[k])
            if is_hopeless and timings in (0, _TIMINGS) and (conditions.rows, k) in self._tried:
                shares[k] = _IDLE_SHARE
            stake = waking + rounds * max(costs[k] - tokens[k] / speed, costs[best])
            if self._savings[conditions, k] >= stake:
                return Choice(k, conditions, rounds, speed, stake=stake)
        return Choice(best, conditions, 0, speed, shares)

    def count(
        self,
        budget: Budget,
        counts: Int[np.ndarray, "rounds sequences"],
        judged: Bool[np.ndarray, "rounds sequences"],
        trunks: Int[np.ndarray, "2 rounds sequences"] | None = None,
    ) -> None:
        """A burst's tokens per round, and which of those counts say something about the drafter.

        For trees, `trunks` has how many of their first choices were accepted, and drafted.
        """
        tokens, rounds = counts[judged], int(counts.any(1).sum())
        if trunks is None:
            self._acceptance.add(tokens - 1, np.full_like(tokens, budget.drafts), rounds)
            return
        accepted, drafted = trunks[:, judged]
        self._acceptance.add(accepted, drafted.clip(1), rounds)  # An empty tree is a miss too.
        self._yields[budget] *= 0.5 ** (rounds / _HALF_LIFE / 4)
        self._yields[budget] += tokens.sum(), tokens.size * self.tokens(Budget(budget.drafts))

    def time(
        self,
        choice: Choice,
        counts: Int[np.ndarray, "rounds sequences"],
        seconds: float,
        catching_up: float,
    ) -> None:
        conditions, rounds = choice.conditions, int(counts.any(1).sum())
        if conditions is None or not rounds:
            return
        self._timings[conditions, choice.budget].append(seconds / rounds)
        self._seconds += seconds
        self._tried.add((conditions.rows, choice.budget))
        timed = self._timed(conditions, [k for own, k in self._timings if own == conditions])
        if PLAIN in timed and not (conditions.compiling or conditions.tokens):
            self._ratios.update({(conditions.rows, k): c / timed[PLAIN] for k, c in timed.items()})
        for budget, share in choice.shares.items():
            self._savings[conditions, budget] += share * seconds
        if choice.probe_rounds:
            earned = rounds * counts[counts > 0].mean() / choice.speed
            self._savings[conditions, choice.budget] = choice.stake + earned - seconds - catching_up

    def _costs(self, conditions: Conditions, budgets: Sequence[Budget]) -> dict[Budget, float]:
        timed = self._timed(conditions, budgets)
        ratios = {} if conditions.tokens else self._remembered(conditions.rows, budgets)
        if not (plain := [cost / ratios[k] for k, cost in timed.items() if k in ratios]):
            return timed
        return {k: statistics.median(plain) * ratio for k, ratio in ratios.items()} | timed

    def _remembered(self, rows: int, budgets: Sequence[Budget]) -> dict[Budget, float]:
        return {k: self._ratios[rows, k] for k in budgets if (rows, k) in self._ratios}

    def _timed(self, conditions: Conditions, budgets: Sequence[Budget]) -> dict[Budget, float]:
        timings = {k: self._timings[conditions, k] for k in budgets}
        return {k: statistics.median_low(timed) for k, timed in timings.items() if timed}

    def _drafting(self, budget: Budget) -> float:
        return 1 + self._draft_cost * budget.drafts

    def _work(self, rows: int, budget: Budget) -> int:
        return rows * (budget.size + 1) + self._free_tokens
