"""Says once if acceptance has collapsed. A broken drafter shows in nothing else."""

from jspec.api.outputs import Speculation
from jspec.plan import Plan
from jspec.utils.console import logger

# A working drafter has well over half of its first drafts accepted.
_COLLAPSED = 0.1
_ROUNDS_JUDGED = 64
_ROUNDS_JUDGED_AT_REST = 12  # A drafter that rests would take long to reach the other number.


class AcceptanceMonitor:
    """Judges each stretch of rounds alone, so that a collapse after a good start is seen too."""

    def __init__(self, plan: Plan) -> None:
        self._drafter, self._suspects = plan.drafting.description, plan.drafting.suspects
        if plan.weights.checkpoint is None:
            self._suspects = None  # Nothing is expected of random weights.
        self._recent = Speculation()

    def add(self, speculation: Speculation) -> None:
        if self._suspects is not None and speculation.drafted:
            self._recent += speculation
            self._judge(_ROUNDS_JUDGED)

    def rest(self) -> None:
        """Drafting has stopped, because it did not pay."""
        self._judge(_ROUNDS_JUDGED_AT_REST)

    def _judge(self, rounds: int) -> None:
        recent = self._recent
        if not recent.drafted or recent.drafted_by_position[0] < rounds:
            return
        if (share := recent.acceptance_by_position[0]) < _COLLAPSED:
            logger.warning(
                f"Only {share:.0%} of the drafter's first drafts were accepted in the last "
                f"{recent.rounds} rounds ({self._drafter}). Output is unaffected, but no faster. "
                f"Likely causes: {self._suspects}. A high temperature also lowers acceptance."
            )
            self._suspects = None
        self._recent = Speculation()
