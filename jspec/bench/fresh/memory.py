"""The process's peak memory, against its plan."""

from functools import partial
from typing import Any

from jspec.bench.backend import Job, Request
from jspec.bench.fresh.setup import Setup, new_worker
from jspec.bench.ours import Jspec
from jspec.utils.console import align, format_bytes

HELP = "compare the plan with the peak memory, once every batch size has been compiled"
_TOKENS = 4  # Of each prompt, and of each answer.


def measure(setup: Setup) -> dict[str, Any]:
    with new_worker() as worker:
        worker.create(partial(Jspec, setup.keywords))
        rows = worker.call("max_num_seqs")
        job = Job([Request([row % _TOKENS] * _TOKENS, _TOKENS) for row in range(rows)])
        worker.call("warm_up", [job])
        worker.call("run", job)
        sizes = worker.call("memory")
    return {"rows": rows} | {f"{part}_bytes": size for part, size in sizes.items()}


def lines(figures: dict[str, Any]) -> list[str]:
    peak, needed = figures["peak_bytes"], figures["weights_bytes"] + figures["cache_bytes"]
    sizes = {"peak": peak, "planned": figures["planned_bytes"], "weights and cache": needed}
    rows = [[f"After every size to {figures['rows']} rows", "memory", "the peak is"]]
    for name, size in sizes.items():
        gap = f"{format_bytes(abs(peak - size))} {'more' if peak > size else 'less'}"
        rows.append([name, format_bytes(size), "" if name == "peak" else gap])
    return [line.rstrip() for line in align(rows)]
