"""How many drafts a burst should make: the number that has lately given most tokens per second.

Each length's cost is timed, and its yield follows from acceptance by position. Neither is known
unless that length runs now and then. So while the best one runs, each other saves up a small share
of the time, and is probed once its savings cover what that could lose. A probe is then charged what
it did lose, so one that pays is repeated at once, and together they never cost more than the share.

A length that was never timed also saves whatever it is guessed to gain, and has to cover its
compilation. A job that is shorter than a compilation therefore never waits for one.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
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


class Choice(NamedTuple):
    drafts: int
    round_seconds: float | None = None
    """None until some length has been timed with this many rows."""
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
        self._timings: dict[tuple[int, int], deque[float]] = defaultdict(
            lambda: deque(maxlen=_TIMINGS)
        )
        self._savings: dict[tuple[int, int], float] = defaultdict(float)

    def choose(
        self,
        rows: int,
        lengths: Sequence[int],
        drafting: float,
        price: Callable[[int], float],
        unread: int = 0,
        predicted: bool = False,
    ) -> Choice:
        """`drafting` is the share of rows that draft, and `price` the seconds to compile a length.

        `unread` counts the prompts' tokens that a resting drafter would first have to read.
        `lengths` ascend. Asking changes nothing.
        """
        tokens = {k: 1 + drafting * self._acceptance.expected(k) for k in lengths}
        work = {k: rows * (k + 1) + self._free_tokens for k in lengths}
        timings = {k: self._timings[rows, k] for k in lengths}
        costs = {k: statistics.median_low(timed) for k, timed in timings.items() if timed}
        if not costs:
            ready = [k for k in lengths if not price(k)] or lengths
            # The longest shows most of a new drafter, but a large batch would pay dearly for that.
            # A prediction is the user's word that it will pay.
            if not self._acceptance.is_known and (predicted or rows <= self._free_tokens):
                return Choice(ready[-1])
            return Choice(max(ready, key=lambda k: tokens[k] / work[k]))

        best = max(costs, key=lambda k: tokens[k] / costs[k])
        speed, shares = tokens[best] / costs[best], {}
        longer = min((k for k in lengths if k > best), default=None)
        rounds = min(max(int(_PROBE_SECONDS / costs[best]), 1), MAX_ROUNDS)
        waking = 0.0 if best else unread * self._draft_cost * costs[best] / work[best]
        for k in (k for k in lengths if k != best):
            eager = k == longer or len(timings[k]) < _TIMINGS
            shares[k] = _EAGER_SHARE if eager else _IDLE_SHARE
            if k not in costs:
                spared = (1 + self._draft_cost * min(k, best)) / (1 + self._draft_cost * best)
                costs[k] = costs[best] * work[k] / work[best] * spared
                shares[k] = max(shares[k], 1 - speed * costs[k] / tokens[k])
            stake = waking + rounds * max(costs[k] - tokens[k] / speed, costs[best])
            if self._savings[rows, k] >= price(k) + stake:
                return Choice(k, costs[k], rounds, speed, stake=stake)
        return Choice(best, costs[best], 0, speed, shares)

    def record(
        self,
        rows: int,
        choice: Choice,
        counts: Int[np.ndarray, "rounds sequences"],
        judged: np.ndarray,
        seconds: float,
        catching_up: float,
    ) -> None:
        """A burst's tokens per round, and which of those counts say something about the drafter."""
        if not (rounds := int(counts.any(1).sum())):
            return
        self._timings[rows, choice.drafts].append(seconds / rounds)
        self._acceptance.add(counts[judged] - 1, choice.drafts, rounds)
        for drafts, share in choice.shares.items():
            self._savings[rows, drafts] += share * seconds
        if choice.probe_rounds:
            earned = rounds * counts[counts > 0].mean() / choice.speed
            self._savings[rows, choice.drafts] = choice.stake + earned - seconds - catching_up
