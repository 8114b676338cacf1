"""Figures to a picture. matplotlib is imported only when a plot is asked for."""

import textwrap
from pathlib import Path
from typing import Any

from jspec.bench.report import heading
from jspec.utils.errors import SetupError
from jspec.utils.extras import require

_SUFFIXES = (".png", ".svg", ".pdf")
_DECODE = "decode_tokens_per_second", "decode tokens/s"
_SWEEPS = {
    "batches": (("requests", "requests in the batch"), ("job_tokens_per_second", "job tokens/s")),
    "contexts": (("prompt_tokens", "prompt tokens"), _DECODE),
}


def check_plot(file: Path) -> None:
    if file.suffix.lower() not in _SUFFIXES:
        raise SetupError(f"Cannot draw {file}. End its name with {', '.join(_SUFFIXES)}.")
    require("bench", "matplotlib", purpose="--plot")


def draw(report: dict[str, Any], file: Path) -> None:
    """Bars for single requests, and a panel of lines for each sweep."""
    import matplotlib
    from matplotlib.figure import Figure

    kinds = [kind for kind in ("results", *_SWEEPS) if report.get(kind)]
    tables = [report, *(table for kind in _SWEEPS for table in report.get(kind, ()))]
    names = dict.fromkeys(name for table in tables for name in table["results"])
    colours = {name: f"C{index}" for index, name in enumerate(names)}
    # A model's name is text, even if it has dollar signs.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(2 + 5 * len(kinds), 4.8), layout="constrained")
        lines = [textwrap.fill(line, 20 + 55 * len(kinds)) for line in heading(report)]
        figure.suptitle("\n".join(lines), fontsize="medium")
        for index, kind in enumerate(kinds):
            axes = figure.add_subplot(1, len(kinds), index + 1)
            axes.spines[["top", "right"]].set_visible(False)
            if kind == "results":
                _bars(axes, report[kind], colours)
            else:
                _lines(axes, report[kind], colours, *_SWEEPS[kind])
        if warnings := [note for note in report["notes"] if note.startswith("WARNING")]:
            lines = [textwrap.fill(line, 25 + 65 * len(kinds)) for line in warnings]
            figure.supxlabel("\n".join(lines), fontsize="small", color="firebrick")
        figure.savefig(file, dpi=150)


def _bars(axes: Any, results: dict[str, Any], colours: dict[str, str]) -> None:
    key, label = _DECODE
    rates = {name: figures[key] for name, figures in results.items() if figures[key]}
    bars = axes.barh(list(rates), list(rates.values()), color=[colours[name] for name in rates])
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel(f"{label}, one request at a time")


def _lines(
    axes: Any,
    tables: list[dict[str, Any]],
    colours: dict[str, str],
    x: tuple[str, str],
    y: tuple[str, str],
) -> None:
    for name, colour in colours.items():
        points = [(t[x[0]], rate) for t in tables if (rate := t["results"].get(name, {}).get(y[0]))]
        if points:
            axes.plot(*zip(*sorted(points), strict=True), "o-", color=colour, label=name)
    ticks = [table[x[0]] for table in tables]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set(xlabel=x[1], ylabel=y[1], ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.legend(fontsize="small")
