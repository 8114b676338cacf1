"""How many drafts a burst should make: the number that has lately given most tokens per second.

Each length's cost is timed, and its yield follows from acceptance by position. Neither is known
unless that length runs now and then. So while the best one runs, each other saves up a small share
of the time, and is probed once its savings cover what that could lose. A probe is then charged what
it did lose, so one that pays is repeated at once, and together they never cost more than the share.

A length that was never timed also saves whatever it is guessed to gain. Plain decoding is timed at
once, so a drafter that cannot pay is dropped within the first rounds.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jspec.api.config.speculative import MAX_DRAFTS
from jspec.decode.burst import MAX_ROUNDS

_HALF_LIFE = 24  # Rounds, of what is known about acceptance.
_TIMINGS = 3  # Their median shrugs off one slow spell.
_PROBE_SECONDS = 0.05  # In a shorter burst, launching would hide the cost of a round.
# Only a longer length can show that acceptance has recovered. Others are just timed again.
_EAGER_SHARE, _IDLE_SHARE = 0.02, 0.0025


class Acceptance:
    """Recent counts, by position, of the drafts that were reached and of those that were kept."""

    def __init__(self) -> None:
        self._reached, self._kept = np.zeros((2, MAX_DRAFTS))
        self._reached[0], self._kept[0] = 8, 6  # A new drafter is trusted for a few rounds.
        self.is_known = False

    def add(self, accepted: Int[np.ndarray, " samples"], drafts: int, rounds: int) -> None:
        fading = min(max(0.5 ** (rounds / _HALF_LIFE), 2 / self._reached[0]), 1)
        self._reached *= fading
        self._kept *= fading
        self._reached[:drafts] += (accepted[:, None] >= np.arange(drafts)).sum(0)
        self._kept[:drafts] += (accepted[:, None] > np.arange(drafts)).sum(0)
        self.is_known |= bool(drafts and accepted.size)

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
    drafts: int
    conditions: Conditions | None = None
    probe_rounds: int = 0
    """How long the burst may be, if it is a probe."""
    speed: float = 0.0
    """Tokens per row and second, at the best length."""
    shares: Mapping[int, float] = {}
    """Of the burst's time, what each other length saves."""
    stake: float = 0.0
    """The savings that a probe spends."""


class DraftControl:
    """`free_tokens` and `draft_cost` serve only to guess at lengths that were never timed.

    A pass of the target is taken to cost its tokens plus `free_tokens`, and each draft to add
    `draft_cost` of that.
    """

    def __init__(self, free_tokens: int, draft_cost: float) -> None:
        self._free_tokens, self._draft_cost = free_tokens, draft_cost
        self._acceptance = Acceptance()
        self._timings: dict[tuple[Conditions, int], deque[float]] = defaultdict(
            lambda: deque(maxlen=_TIMINGS)
        )
        self._savings: dict[tuple[Conditions, int], float] = defaultdict(float)

    def tokens(self, drafts: int, drafting: float = 1) -> float:
        """Per row and round, if that share of the rows draft."""
        return 1 + drafting * self._acceptance.expected(drafts)

    def likely(self, rows: int, lengths: Sequence[int], predicted: bool = False) -> int:
        """The length that seems best, going by timings only if there are some to compare."""
        for compiling in False, True:
            if len(costs := self._costs(Conditions(rows, 0, compiling), lengths)) > 1:
                return max(costs, key=lambda k: self.tokens(k) / costs[k])
        # The longest shows most of a new drafter, but a large batch would pay dearly for that.
        # A prediction is the user's word that it will pay.
        if not self._acceptance.is_known and (predicted or rows <= self._free_tokens):
            return max(lengths)
        return max(lengths, key=lambda k: self.tokens(k) / self._work(rows, k))

    def choose(
        self,
        conditions: Conditions,
        lengths: Sequence[int],
        drafting: float,
        unread: int = 0,
        predicted: bool = False,
    ) -> Choice:
        """`drafting` is the share of rows that draft. `lengths` ascend. Asking changes nothing.

        `unread` counts the prompts' tokens that a resting drafter would first have to read.
        """
        if not (costs := self._costs(conditions, lengths)):
            first = self.likely(conditions.rows, lengths, predicted) if drafting else lengths[0]
            return Choice(first, conditions)

        tokens = {k: self.tokens(k, drafting) for k in lengths}
        work = {k: self._work(conditions.rows, k) for k in lengths}
        best = max(costs, key=lambda k: tokens[k] / costs[k])
        speed, shares = tokens[best] / costs[best], {}
        if lengths[0] == 0 and 0 not in costs:
            return Choice(0, conditions, 1, speed)
        longer = min((k for k in lengths if k > best), default=None)
        rounds = min(max(int(_PROBE_SECONDS / costs[best]), 1), MAX_ROUNDS)
        waking = 0.0 if best else unread * self._draft_cost * costs[best] / work[best]
        for k in (k for k in lengths if k != best):
            eager = k == longer or len(self._timings[conditions, k]) < _TIMINGS
            shares[k] = _EAGER_SHARE if eager else _IDLE_SHARE
            if k not in costs:
                spared = (1 + self._draft_cost * min(k, best)) / (1 + self._draft_cost * best)
                costs[k] = costs[best] * work[k] / work[best] * spared
                shares[k] = max(shares[k], 1 - speed * costs[k] / tokens[k])
            stake = waking + rounds * max(costs[k] - tokens[k] / speed, costs[best])
            if self._savings[conditions, k] >= stake:
                return Choice(k, conditions, rounds, speed, stake=stake)
        return Choice(best, conditions, 0, speed, shares)

    def count(
        self, drafts: int, counts: Int[np.ndarray, "rounds sequences"], judged: np.ndarray
    ) -> None:
        """A burst's tokens per round, and which of those counts say something about the drafter."""
        self._acceptance.add(counts[judged] - 1, drafts, int(counts.any(1).sum()))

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
        self._timings[conditions, choice.drafts].append(seconds / rounds)
        for drafts, share in choice.shares.items():
            self._savings[conditions, drafts] += share * seconds
        if choice.probe_rounds:
            earned = rounds * counts[counts > 0].mean() / choice.speed
            self._savings[conditions, choice.drafts] = choice.stake + earned - seconds - catching_up

    def _costs(self, conditions: Conditions, lengths: Sequence[int]) -> dict[int, float]:
        timings = {k: self._timings[conditions, k] for k in lengths}
        return {k: statistics.median_low(timed) for k, timed in timings.items() if timed}

    def _work(self, rows: int, drafts: int) -> int:
        return rows * (drafts + 1) + self._free_tokens
