"""Runs to figures. These are the JSON file's contents: keys may be added, and never change."""

from typing import Any

from jspec.bench.backends import PLAIN
from jspec.bench.edits import EDITS, compare
from jspec.bench.runner import Result
from jspec.bench.workloads import Workload

FORMAT_VERSION = 1


def summarise(workload: Workload, result: Result, bandwidth: float) -> dict[str, Any]:
    """Rates are totals over totals. Decoding's are None if nothing came after the first tokens."""
    runs = result.runs
    waited = sum(run.first.seconds for run in runs)
    seconds, tokens = sum(run.last.seconds for run in runs), sum(run.last.tokens for run in runs)
    decoded = tokens - sum(run.first.tokens for run in runs)
    rounds = sum(run.last.rounds - run.first.rounds for run in runs)
    read = sum(run.last.bytes_read - run.first.bytes_read for run in runs)
    decoding = seconds - waited
    return {
        "decode_tokens_per_second": decoded / decoding if decoded else None,
        "prefill_tokens_per_second": sum(len(r.prompt) for r in workload.requests) / waited,
        "job_tokens_per_second": tokens / seconds,
        "tokens_per_round": tokens / sum(run.request_rounds for run in runs),
        "round_seconds": decoding / rounds if rounds else None,
        "time_to_first_token": waited / len(runs),
        "seconds": seconds,
        "compile_seconds": sum(run.compile_seconds for run in runs),
        "bandwidth_share": read / bandwidth / decoding if decoded else None,
        **{f"{part}_bytes": size for part, size in result.memory.items()},
        "identical_outputs": result.identical_outputs,
    }


def tabulate(timed: list[tuple[Workload, dict[str, Result]]], bandwidth: float) -> dict[str, Any]:
    """`results` for single requests, and a list of tables for each other kind of workload."""
    tables: dict[str, Any] = {"results": {}}
    for workload, results in timed:
        figures = {name: summarise(workload, result, bandwidth) for name, result in results.items()}
        if workload.kind != "single":
            table = {
                "title": workload.title,
                "requests": len(workload.requests),
                "prompt_tokens": sum(len(request.prompt) for request in workload.requests),
                "output_tokens": sum(map(len, results[PLAIN].outputs)),
                "results": figures,
            }
            tables.setdefault(workload.kind, []).append(table)
            continue
        tables["results"] = figures
        answers = zip(EDITS, workload.requests, results[PLAIN].outputs, strict=False)
        if edits := [
            {"name": edit.name, **compare(request.prediction, answer)}
            for edit, request, answer in answers
            if request.prediction
        ]:
            tables["edits"] = edits
    return tables
