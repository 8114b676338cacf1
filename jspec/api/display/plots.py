"""Acceptance by position, and speed by number of drafts."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jspec.utils.extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jspec.api.outputs import Speculation


def acceptance(speculation: "Speculation") -> "Figure":
    figure, [axes] = _figure(1)
    shares = speculation.acceptance_by_position
    bars = axes.bar(range(1, len(shares) + 1), shares)
    axes.bar_label(bars, [f"{share:.0%}" for share in shares], padding=2)
    _label_acceptance(axes)
    axes.set_title(
        f"{speculation.tokens_per_round:.2f} tokens per round" if shares else "No drafts"
    )
    return figure


def comparison(
    plain: float, speeds: Mapping[str, Mapping[int, float]], counts: Mapping[str, "Speculation"]
) -> "Figure":
    """For each drafter: tokens/s by number of drafts, and its counts with the most drafts."""
    figure, (left, right) = _figure(2)
    lines = [left.axhline(plain, color="grey", linestyle="--")]
    for (name, speed), style in zip(speeds.items(), _styles(), strict=False):
        shares = counts[name].acceptance_by_position
        lines += left.plot(list(speed), list(speed.values()), **style)
        right.plot(range(1, len(shares) + 1), shares, **style)
    left.set(title="Speed", xlabel="drafts per round (K)", ylabel="tokens/s")
    left.set_ylim(0, 1.1 * left.get_ylim()[1])
    left.set_xticks(sorted({drafts for speed in speeds.values() for drafts in speed}))
    _label_acceptance(right)
    right.set_title("Acceptance")
    legend = figure.legend(lines, ["no drafter", *speeds], loc="outside lower center", ncols=2)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A drafter's name is text, even if it has dollar signs.
    return figure


def _figure(panels: int) -> tuple["Figure", Any]:
    require("notebook", "matplotlib", purpose="A plot")
    from jspec.api.display.figure import ShownFigure

    figure = ShownFigure(figsize=(4.6 * panels, 3 + 0.4 * panels), layout="constrained")
    [row] = figure.subplots(1, panels, squeeze=False)
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def _label_acceptance(axes: Any) -> None:
    axes.set(xlabel="position of the draft", ylabel="accepted", ylim=(0, 1.08))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.yaxis.set_major_formatter("{x:.0%}")


def _styles() -> Iterator[dict[str, str]]:
    """Markers differ too, so that lines can be told apart without colour."""
    for index, marker in enumerate(itertools.cycle("os^Dvx*")):
        yield {"color": f"C{index}", "marker": marker}
