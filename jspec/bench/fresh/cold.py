"""A drafter's speed while its programs are still compiling, and soon after."""

import itertools
import time
from functools import partial
from typing import Any, NamedTuple

from jspec.bench.agreement import check_agreement
from jspec.bench.backend import Job, Request, Run
from jspec.bench.fresh.setup import Setup, new_worker
from jspec.bench.ours import Jspec
from jspec.bench.prompts import PROMPTS
from jspec.bench.worker import Worker
from jspec.bench.workloads import encode_prompt
from jspec.utils.console import align

HELP = "time the drafter from an empty compile cache on, against plain decoding that is warm"
SETTLING_SECONDS = 20


class Turn(NamedTuple):
    """One prompt, answered with the drafter and then without."""

    job: Job
    speculative: Run
    plain: Run
    is_late: bool
    is_compiling: bool


def measure(setup: Setup) -> dict[str, Any]:
    plan, flags = setup.plan, setup.flags
    keywords = {"enable_prefix_caching": False, **setup.keywords}  # The prompts come round again.
    prompts = [encode_prompt(plan, text) for _, text in PROMPTS]
    jobs = [Job([Request(prompt, flags["max_tokens"])], streamed=True) for prompt in prompts]
    with Worker() as plain:
        plain.create(partial(Jspec, keywords | {"speculative_config": None}))
        plain.call("warm_up", jobs)
        with new_worker() as speculative:
            speculative.create(partial(Jspec, keywords))
            turns = _take_turns(speculative, plain, jobs)
        for job, ours, base, *_ in () if plan.settings.forced_length else turns:
            [request], [expected], [actual] = job.requests, base.outputs, ours.outputs
            judge = partial(plain.call, "next_logprobs")
            check_agreement("jspec", request.prompt, expected, actual, plan.place.dtype, judge)
    phases = {
        "early": [turn for turn in turns if not turn.is_late],
        "compiling": [turn for turn in turns if turn.is_compiling],
        "late": [turn for turn in turns if turn.is_late],
    }
    return {"settling_seconds": SETTLING_SECONDS} | {
        name: _summarise(own) for name, own in phases.items() if own
    }


def lines(figures: dict[str, Any]) -> list[str]:
    titles = {
        "early": f"the {figures['settling_seconds']} s after the first answer",
        "compiling": "while compiling in the background",
        "late": f"from {figures['settling_seconds']} s on",
    }
    rows = [["From an empty cache", "answers", "job tok/s", "plain", "against plain"]]
    for name, title in titles.items():
        if phase := figures.get(name):
            ours, plain = phase["tokens_per_second"], phase["plain_tokens_per_second"]
            rates = f"{ours:.1f}", f"{plain:.1f}", f"{ours / plain:.2f}x"
            rows.append([title, str(phase["answers"]), *rates])
    return align(rows)


def _take_turns(speculative: Worker, plain: Worker, jobs: list[Job]) -> list[Turn]:
    """Until every prompt has had a late turn. Plain's turns do not count as time to settle in."""
    speculative.call("run", jobs[-1])
    turns, upcoming, elapsed = list[Turn](), itertools.cycle(jobs), 0.0
    while sum(turn.is_late for turn in turns) < len(jobs):
        job, began = next(upcoming), time.perf_counter()
        was_compiling, run = speculative.call("is_compiling"), speculative.call("run", job)
        is_compiling = was_compiling and speculative.call("is_compiling")
        is_late, elapsed = elapsed >= SETTLING_SECONDS, elapsed + time.perf_counter() - began
        with speculative.paused():
            turns.append(Turn(job, run, plain.call("run", job), is_late, is_compiling))
    return turns


def _summarise(turns: list[Turn]) -> dict[str, Any]:
    """Any wait for the compiler counts against the drafter, and not against plain."""
    ours, plain = [turn.speculative for turn in turns], [turn.plain for turn in turns]
    return {
        "answers": len(turns),
        "tokens_per_second": sum(run.last.tokens for run in ours)
        / sum(run.last.seconds + run.compile_seconds for run in ours),
        "plain_tokens_per_second": sum(run.last.tokens for run in plain)
        / sum(run.last.seconds for run in plain),
    }
