"""The chains and trees that a batch may choose from."""

from jspec.drafters import Drafter
from jspec.engine.draft_control import PLAIN, Budget
from jspec.plan import Plan
from jspec.scheduler.sequence import Sequence
from jspec.utils.console import notice


class DraftLengths:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._speculative = plan, plan.config.speculative_config
        self._trees_compile = True

    def allowed(
        self, sequences: list[Sequence], size: int, rows: int, predicted: bool
    ) -> tuple[Budget, ...]:
        """Ascending, for `size` sequences in a program of `rows` rows."""
        speculative, most = self._speculative, self._plan.settings.num_drafts
        if predicted and not (most := self._plan.memory.drafts_with_predictions(rows)):
            notice(
                f"Predictions are not used in batches of {rows} rows, whose drafts would need more "
                'memory than is planned. Lower max_num_seqs, or set speculative_config={"method": '
                '"suffix"} to plan for them.'
            )
        if speculative is not None:
            most = speculative.drafts_for_batch(size, most)
        if not (most and any(s.params.speculate for s in sequences)):
            return (PLAIN,)
        nodes = self._plan.memory.nodes_for(rows) if self._trees_compile and not predicted else 0
        if self.is_pinned(sequences):
            return (Budget(most, nodes),)
        # A user's drafter may be written for just the number of drafts that they asked for.
        lengths = {0, most}
        if not (predicted or (speculative is not None and isinstance(speculative.model, Drafter))):
            lengths |= {most // 4 * (most >= 8), most // 2}
        trees = {nodes, min(max(nodes // 2, most), nodes)} - {0}
        return tuple(sorted([*map(Budget, lengths), *(Budget(most, n) for n in trees)]))

    def is_pinned(self, sequences: list[Sequence]) -> bool:
        fixed = self._speculative is not None and not self._speculative.adapts
        return fixed or self.shapes_text(sequences)

    def shapes_text(self, sequences: list[Sequence]) -> bool:
        """Unless its noise is coupled, a sample depends on the lengths, and so could not repeat."""
        return self._plan.config.seed is not None and any(
            s.params.temperature and not s.coupled for s in sequences
        )

    def gives_up_trees(self, error: BaseException | None) -> bool:
        """After such an `error` of the compiler's, unless trees were asked for."""
        if error is None or self._speculative is None or self._speculative.tree_nodes:
            return False
        notice(f"Drafts will be chains, since a tree did not compile: {str(error)[:300]}")
        self._trees_compile = False
        return True
