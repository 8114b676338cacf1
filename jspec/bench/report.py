"""Figures to text."""

from collections.abc import Callable, Iterator
from typing import Any

from jspec.bench.backends import PLAIN, SPECULATIVE, TRANSFORMERS
from jspec.bench.fresh import MEASUREMENTS
from jspec.utils.console import align, format_bytes

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "decode_tokens_per_second": ("decode tok/s", "{:.1f}".format),
    "prefill_tokens_per_second": ("prefill tok/s", "{:.1f}".format),
    "job_tokens_per_second": ("job tok/s", "{:.1f}".format),
    "tokens_per_round": ("tok/round", "{:.2f}".format),
    "round_seconds": ("round", lambda seconds: f"{seconds * 1e3:.2f} ms"),
    "time_to_first_token": ("first token", "{:.3f} s".format),
    "peak_bytes": ("peak memory", format_bytes),
    "bandwidth_share": ("bandwidth", "{:.0%}".format),
}
_RATES = ("decode", "prefill", "job")


def format_report(report: dict[str, Any]) -> str:
    single = {"title": "One request at a time", "requests": report["runs"], **report}
    tables = [single, *report.get("batches", ()), *report.get("contexts", ())]
    parts = [
        heading(report),
        *(_table(table) for table in tables if table["results"]),
        _scaling(report.get("scaling")),
        _startup(report.get("startup")),
        *(each.lines(report[name]) for name, each in MEASUREMENTS.items() if name in report),
        _traces(report.get("traces")),
        _edits(report.get("edits")),
        list(_notes(report, [*tables, *report.get("scaling", ())])),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def heading(report: dict[str, Any]) -> list[str]:
    forced = report["forced_acceptance_length"]
    lines = [
        f"{report['model']}, drafter: {report['drafter']}",
        f"{report['device']}, {report['dtype']}, {report['kernels']} kernels, "
        f"reads {report['read_bandwidth'] / 1e9:.1f} GB/s",
    ]
    if forced:
        lines.append(f"Synthetic: weights are random, and rounds are forced to {forced} tokens.")
    elif report["synthetic"]:
        lines.append("Weights are random, so acceptance is synthetic.")
    return lines


def _shown(value: float | None, show: Callable[[float], str]) -> str:
    return "-" if value is None else show(value)


def _same(figures: dict[str, Any], requests: int) -> str:
    return _shown(figures["identical_outputs"], lambda count: f"{count} of {requests}")


def _table(table: dict[str, Any]) -> list[str]:
    results = table["results"]
    rows = [[table["title"], *(title for title, _ in _COLUMNS.values()), "same output"]]
    for name, figures in results.items():
        cells = [_shown(figures[key], show) for key, (_, show) in _COLUMNS.items()]
        rows.append([name, *cells, _same(figures, table["requests"])])
    return [*align(rows), *(_ratios(results, *pair) for pair in _pairs(list(results)))]


def _pairs(names: list[str]) -> Iterator[tuple[str, str]]:
    """Each of jspec's contenders against plain, and jspec as it was set up against each peer."""
    for name in names[1:]:
        if name.startswith("jspec"):
            yield name, PLAIN
        else:
            yield SPECULATIVE if SPECULATIVE in names else PLAIN, name


def _ratios(results: dict[str, Any], name: str, base: str) -> str:
    rates = {r: [results[n][f"{r}_tokens_per_second"] for n in (name, base)] for r in _RATES}
    ratios = [f"{rate} {own / other:.2f}x" for rate, (own, other) in rates.items() if own and other]
    return f"  {name} against {base}: {', '.join(ratios)}"


def _scaling(tables: list[dict[str, Any]] | None) -> list[str]:
    if not tables:
        return []
    sizes = {"peak_bytes": "peak memory", "in_use_bytes": "at the end", "planned_bytes": "planned"}
    rows = [["Scaling", "requests", "tokens", "time", "of base", *sizes.values(), "same output"]]
    for name, base in tables[0]["results"].items():
        for table in tables:
            figures = table["results"][name]
            rows.append(
                [
                    f"{name}, {table['title']}",
                    str(table["requests"]),
                    str(table["output_tokens"]),
                    f"{figures['seconds']:.2f} s",
                    f"{figures['seconds'] / base['seconds']:.2f}x",
                    *(format_bytes(figures[key]) for key in sizes),
                    _same(figures, table["requests"]),
                ]
            )
    return align(rows)


def _startup(starts: dict[str, Any] | None) -> list[str]:
    if not starts:
        return []
    rows, seconds = [["A fresh process", "first token", "compiling"]], "{:.1f} s".format
    for name, turns in starts.items():
        for turn, start in turns.items():
            cells = seconds(start["seconds"]), _shown(start["compile_seconds"], seconds)
            rows.append([f"{name}, {turn} start", *cells])
    if TRANSFORMERS not in starts:
        return align(rows)
    ours, theirs = (turns["second"]["seconds"] for turns in starts.values())
    return [*align(rows), f"  jspec's second start takes {ours / theirs:.2f}x transformers' time"]


def _traces(traces: dict[str, Any] | None) -> list[str]:
    rows = [
        [name, _shown(trace["idle_share"], "{:.1%}".format), trace["folder"]]
        for name, trace in (traces or {}).items()
    ]
    return align([["Under the profiler", "idle while decoding", "trace"], *rows]) if rows else []


def _edits(edits: list[dict[str, Any]] | None) -> list[str]:
    if not edits:
        return []
    line = (
        "  {name}: {prediction_tokens} predicted, {answer_tokens} answered; {kept} kept, "
        "{inserted} inserted and {deleted} deleted, in {places} places"
    )
    title = "Each prediction is the text to be edited. In tokens, against plain's answer:"
    return [title, *(line.format(**edit) for edit in edits)]


def _notes(report: dict[str, Any], tables: list[dict[str, Any]]) -> Iterator[str]:
    if report["forced_acceptance_length"]:
        yield "Forced acceptance changes the output, so it was not checked."
    elif any(table["results"] for table in tables):
        yield "Outputs that are not the same as plain's first differ at a near-tie."
    for table in tables:
        for name, figures in table["results"].items():
            if seconds := figures["compile_seconds"]:
                yield f"{table['title']}: {name} compiled for {seconds:.1f} s, which is left out."
    yield from report["notes"]
