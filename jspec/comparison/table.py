"""What `compare` found."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from jspec.api.display import html, plots
from jspec.api.outputs import Results, Speculation
from jspec.utils.console import align

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOISE = 1.05  # A smaller speed-up cannot be told from none.
_HEADING = "drafter", "K", "tokens/s", "speed-up", "tokens per round", "accepted", "same output"


def shape_of(config: dict[str, Any] | None) -> str:
    drafts, nodes = ((config or {}).get(k, 0) for k in ("num_speculative_tokens", "num_tree_nodes"))
    return f"{drafts}, tree of {nodes}" if nodes else str(drafts)


@dataclass(frozen=True)
class Trial:
    """One drafter, with one chain or tree. The first two fields are None for plain decoding."""

    drafter: str | None
    speculative_config: dict[str, Any] | None
    """For `LLM`."""
    tokens_per_second: float
    speedup: float
    speculation: Speculation
    same_output: float
    """The share of samples whose tokens are plain decoding's. Only rounding can lower it."""

    @classmethod
    def of(
        cls,
        drafter: str | None,
        config: dict[str, Any] | None,
        run: tuple[float, Results],
        plain: tuple[float, Results],
    ) -> Self:
        own, expected = ([o.token_ids for r in rs for o in r.outputs] for rs in (run[1], plain[1]))
        same = sum(a == b for a, b in zip(own, expected, strict=True)) / len(own)
        return cls(drafter, config, run[0], run[0] / plain[0], run[1].speculation, same)

    @property
    def num_speculative_tokens(self) -> int:
        return int((self.speculative_config or {}).get("num_speculative_tokens", 0))

    @property
    def num_tree_nodes(self) -> int:
        """Zero for a chain."""
        return int((self.speculative_config or {}).get("num_tree_nodes", 0))


@dataclass(frozen=True, repr=False)
class Comparison:
    """Print it, or display it in a notebook, for a verdict and a table."""

    trials: tuple[Trial, ...]
    """Plain decoding comes first."""
    failures: tuple[str, ...] = ()
    """Why each missing trial is missing."""

    @property
    def best(self) -> Trial:
        """The fastest, or plain decoding if none beats that by 5%."""
        fastest = max(self.trials, key=lambda trial: trial.speedup)
        return fastest if fastest.speedup >= _NOISE else self.trials[0]

    def plot(self) -> "Figure":
        """Speed by number of drafts, and acceptance by position, as a matplotlib figure."""
        plain, *others = self.trials
        speeds: dict[str, dict[int, float]] = defaultdict(dict)
        longest = {}
        for trial in others:
            nodes = trial.num_tree_nodes
            name = f"{trial.drafter}, tree of {nodes}" if nodes else str(trial.drafter)
            speeds[name][trial.num_speculative_tokens] = trial.tokens_per_second
            longest[name] = trial.speculation
        return plots.comparison(plain.tokens_per_second, speeds, longest)

    def __repr__(self) -> str:
        lines = align([_HEADING, *map(self._row, self.trials)])
        return "\n".join([self._verdict(), *lines, *self.failures])

    def _repr_html_(self) -> str:
        table = html.table(map(self._row, self.trials), _HEADING)
        return "".join(
            [html.paragraph(self._verdict()), table, *map(html.paragraph, self.failures)]
        )

    def _verdict(self) -> str:
        if (best := self.best).drafter is None:
            return "Use no drafter: none of these is clearly faster on these prompts."
        tree = f" and num_tree_nodes={best.num_tree_nodes}" * bool(best.num_tree_nodes)
        return (
            f"Use {best.drafter} with num_speculative_tokens={best.num_speculative_tokens}{tree}: "
            f"{best.speedup:.2f}x as fast as plain decoding on these prompts."
        )

    def _row(self, trial: Trial) -> list[str]:
        counted = trial.speculation
        return [
            f"{trial.drafter or 'none'}{' (best)' * (trial is self.best)}",
            shape_of(trial.speculative_config),
            f"{trial.tokens_per_second:,.1f}",
            f"{trial.speedup:.2f}x",
            f"{counted.tokens_per_round:.2f}",
            f"{counted.accepted / counted.drafted:.0%}" if counted.drafted else "-",
            f"{trial.same_output:.0%}",
        ]
