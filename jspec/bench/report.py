"""Runs to figures, and figures to a table."""

from typing import Any

from jspec.bench.contenders import Run
from jspec.console import format_bytes

FORMAT_VERSION = 1

_COLUMNS: dict[str, tuple[str, Any]] = {
    "decode_tokens_per_second": ("decode tok/s", "{:.1f}".format),
    "prefill_tokens_per_second": ("prefill tok/s", "{:.1f}".format),
    "tokens_per_round": ("tok/round", "{:.2f}".format),
    "time_to_first_token": ("first token", "{:.3f} s".format),
    "peak_bytes": ("peak memory", format_bytes),
    "bandwidth_share": ("bandwidth", "{:.0%}".format),
}


def summarise(runs: list[Run], memory: dict[str, int], bandwidth: float) -> dict[str, Any]:
    """Rates are totals over totals. They are None if nothing came after the first tokens."""
    decode_seconds = sum(run.decode_seconds for run in runs)
    waited = sum(run.first_token_seconds for run in runs)

    def rate(amount: float) -> float | None:
        return amount / decode_seconds if decode_seconds else None

    return {
        "decode_tokens_per_second": rate(sum(run.decode_tokens for run in runs)),
        "prefill_tokens_per_second": sum(run.prompt_length for run in runs) / waited,
        "tokens_per_round": sum(len(run.tokens) for run in runs) / sum(run.rounds for run in runs),
        "time_to_first_token": waited / len(runs),
        "bandwidth_share": rate(sum(run.decode_bytes for run in runs) / bandwidth),
        **{f"{part}_bytes": size for part, size in memory.items()},
    }


def format_table(report: dict[str, Any]) -> str:
    rows = [["", *(title for title, _ in _COLUMNS.values()), "same output"]]
    for name, figures in report["results"].items():
        cells = [
            "-" if figures[k] is None else show(figures[k]) for k, (_, show) in _COLUMNS.items()
        ]
        rows.append([name, *cells, f"{figures['identical_outputs']} of {report['runs']}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    synthetic = " Weights are random, so acceptance is synthetic." if report["synthetic"] else ""
    return "\n".join(
        [
            f"{report['model']}, drafter: {report['drafter']}",
            f"{report['device']}, {report['dtype']}, {report['kernels']} kernels, "
            f"reads {report['read_bandwidth'] / 1e9:.1f} GB/s",
            "",
            *lines,
            "",
            f"Outputs that are not the same as plain's first differ at a near-tie.{synthetic}",
            *_format_edits(report.get("edits")),
        ]
    )


def _format_edits(edits: list[dict[str, Any]] | None) -> list[str]:
    if not edits:
        return []
    line = (
        "  {name}: {prediction_tokens} predicted, {answer_tokens} answered; {kept} kept, "
        "{inserted} inserted and {deleted} deleted, in {places} places"
    )
    title = "Each prediction is the text to be edited. In tokens, against plain's answer:"
    return ["", title, *(line.format(**edit) for edit in edits)]
