"""Time plain decoding, speculation and other engines on the same prompts."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jspec.api.config import EngineConfig
from jspec.api.config.speculative import SPECULATIVE_KEYWORDS
from jspec.bench.agreement import Disagreement
from jspec.bench.backend import Job
from jspec.bench.backends import CHOICES, FORCED, LLAMA_CPP_SECONDS, Entry, choose
from jspec.bench.bandwidth import measure_read_bandwidth
from jspec.bench.figures import FORMAT_VERSION, tabulate
from jspec.bench.fresh import MEASUREMENTS
from jspec.bench.fresh.setup import Setup
from jspec.bench.plot import check_plot, draw
from jspec.bench.report import format_report
from jspec.bench.runner import Race
from jspec.bench.startup import time_starts
from jspec.bench.worker import Worker
from jspec.bench.workloads import Workload, context_needed, make_workloads
from jspec.cli.flags import Parser, engine_keywords, run_command
from jspec.plan import Plan, make_plan
from jspec.utils.errors import SetupError

_MAX_TOKENS, _MAX_EDITED_TOKENS = 64, 320
_LEAST = {
    "num_prompts": 0,
    "max_tokens": 2,
    "batch_sizes": 1,
    "context_lengths": 1,
    "max_prompt_tokens": 2,
    "llama_cpp_seconds": 1,
}


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _bench(_parser().read(argv)))


def _parser() -> Parser:
    parser = Parser("jspec bench", __doc__)
    number: dict[str, Any] = {"type": int, "metavar": "N"}

    add = parser.add_argument_group("what to run").add_argument
    help = "prompts to run one at a time; 0 leaves only the other tables (default: 4)"
    add("--num-prompts", default=4, help=help, **number)
    help = f"most tokens for each (default: {_MAX_TOKENS}; {_MAX_EDITED_TOKENS} with --predicted)"
    add("--max-tokens", help=help, **number)
    help = "time edits with the original as the prediction; there is no drafter unless one is named"
    add("--predicted", action="store_true", help=help)
    add("--batch-sizes", nargs="+", help="also time batches of mixed lengths", **number)
    add("--max-prompt-tokens", help="in batches, keep a prompt's last N/4 to N tokens", **number)
    add("--context-lengths", nargs="+", help="also time a prompt of each length", **number)
    help = "also time a batch of --max-num-seqs, ten times its requests and ten times its output"
    add("--scaling", action="store_true", help=help)

    add = parser.add_argument_group("in new processes, from an empty compile cache").add_argument
    add("--startup", action="store_true", help="time the way to the first token, twice")
    for name, measurement in MEASUREMENTS.items():
        add(f"--{name}", action="store_true", help=measurement.HELP)

    add = parser.add_argument_group("contenders").add_argument
    help = f"time only these, and plain: {', '.join(CHOICES)}"
    add("--contenders", nargs="+", choices=CHOICES, metavar="NAME", help=help)
    add("--no-transformers", action="store_true", help="leave transformers out")
    add("--larger-pool", action="store_true", help="also time jspec with 8 times as many pages")
    help = "also time llama.cpp, with the llama-server in this folder or else on PATH"
    add("--llama-cpp", nargs="?", const=None, metavar="DIR", help=help)
    help = f"stop a llama.cpp contender after this much work (default: {LLAMA_CPP_SECONDS})"
    add("--llama-cpp-seconds", help=help, **number)

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    add("--plot", type=Path, metavar="FILE", help="also draw them here; needs matplotlib")
    add("--trace", type=Path, metavar="DIR", help="also profile the first job, into this folder")
    parser.add_engine_flags()
    return parser


def _bench(flags: dict[str, Any]) -> int:
    flags.setdefault("max_tokens", _MAX_EDITED_TOKENS if "predicted" in flags else _MAX_TOKENS)
    _check_numbers(flags)
    _check_files(flags)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The contenders share a GPU.

    plan, keywords = _plan(flags)
    given = keywords.keys() & {"model", "speculative_config", *flags}
    setup = Setup(plan, {key: keywords[key] for key in given}, flags)
    _check_fresh(setup)
    workloads = make_workloads(plan, flags)
    example = workloads or make_workloads(plan, flags | {"num_prompts": 1})
    keywords.setdefault("max_model_len", context_needed(example))
    with tempfile.TemporaryDirectory(prefix="jspec-bench-") as scratch:
        entries = choose(plan, keywords, flags, Path(scratch))
        try:
            report = _measure(setup, entries, workloads, example[0].jobs[0])
        except Disagreement as error:
            print(f"jspec: no timings, because the outputs disagree. {error}", file=sys.stderr)
            return 1
    print(format_report(report))
    if "json" in flags:
        flags["json"].write_text(json.dumps(report, indent=2) + "\n")
    if "plot" in flags:
        draw(report, flags["plot"])
    return 0


def _check_numbers(flags: dict[str, Any]) -> None:
    for name, least in _LEAST.items():
        given = flags.get(name, least)
        if (lowest := min(given) if isinstance(given, list) else given) < least:
            raise SetupError(f"--{name.replace('_', '-')} is {lowest}. Give at least {least}.")
    swept = {"batch_sizes", "context_lengths"} & flags.keys()
    scales = "scaling" in flags and "plot" not in flags
    starts = {"startup", *MEASUREMENTS} & flags.keys() and not {"plot", "trace"} & flags.keys()
    if not flags["num_prompts"] and ("predicted" in flags or not (swept or scales or starts)):
        raise SetupError("That needs at least --num-prompts 1. Raise it, or ask for another table.")
    if "max_prompt_tokens" in flags and not {"batch_sizes", "scaling"} & flags.keys():
        raise SetupError("--max-prompt-tokens applies to batches. Add --batch-sizes or --scaling.")


def _check_fresh(setup: Setup) -> None:
    plan, keywords, flags = setup
    if (compared := {"cold", "command"} & flags.keys()) and "speculative_config" not in keywords:
        raise SetupError(f"--{min(compared)} needs a drafter. Add --spec-model or --spec-method.")
    if "command" in flags and plan.text.tokenizer is None:
        raise SetupError("--command needs a tokenizer. Name one with --tokenizer.")
    if "waits" in flags and keywords.get("max_num_seqs") == 1:
        raise SetupError("--waits runs requests beside a stream. Raise --max-num-seqs.")


def _check_files(flags: dict[str, Any]) -> None:
    for file in filter(None, map(flags.get, ("json", "plot"))):
        if file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
            raise SetupError(f"Cannot write {file}. Name a file in a folder that exists.")
    if "plot" in flags:
        check_plot(flags["plot"])
    if folder := flags.get("trace"):
        nearest = folder if folder.exists() else folder.parent
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise SetupError(f"Cannot write in {folder}. Name a folder, in one that exists.")


def _plan(flags: dict[str, Any]) -> tuple[Plan, dict[str, Any]]:
    """The plan, and the keywords of `LLM` with the target as the model."""
    editing, rows = "predicted" in flags, max(flags.get("batch_sizes", [1]))
    if editing and not {"model", "speculative_config", *SPECULATIVE_KEYWORDS} & flags.keys():
        flags = {**flags, "no_speculation": True}  # The default target comes with a drafter.
    # Prompts repeat, and the peers prefill each afresh.
    keywords = {"max_num_seqs": rows, "enable_prefix_caching": False, **engine_keywords(flags)}
    plan = make_plan(EngineConfig.from_keywords({"max_model_len": "auto", **keywords}))
    if plan.config.model != keywords["model"]:  # That is a drafter, which has named its target.
        drafter = {"model": keywords["model"], "revision": keywords.pop("revision", None)}
        keywords["speculative_config"] = keywords.get("speculative_config", {}) | drafter
        keywords["model"] = plan.config.model
    if editing and not plan.memory.predicted_drafts:
        raise SetupError(
            "--predicted needs a drafter on a recurrent model. Add --spec-method suffix."
        )
    if rows > (most := keywords["max_num_seqs"] * plan.config.data_parallel_size):
        raise SetupError(f"A batch of {rows} cannot run {most} at a time. Raise --max-num-seqs.")
    return plan, keywords


def _measure(
    setup: Setup, entries: list[Entry], workloads: list[Workload], first_job: Job
) -> dict[str, Any]:
    plan, flags, extras = setup.plan, setup.flags, dict[str, Any]()
    forced = getattr(plan.config.speculative_config, FORCED, None)
    with Worker() as worker:
        bandwidth = worker.evaluate(measure_read_bandwidth)
    with Race(entries if workloads else []) as race:
        race.warm_up(workloads)
        timed = [(workload, race.time(workload)) for workload in workloads]
        for workload, results in () if forced else timed:  # Last, as it adds to the peak memory.
            race.check(workload, results, plan.place.dtype)
        if "trace" in flags:
            extras["traces"] = race.trace(first_job, flags["trace"])
    if "startup" in flags:
        prompt = first_job.requests[0].prompt
        extras["startup"] = time_starts(entries, prompt, plan.text.tokenizer is not None)
    extras |= {name: each.measure(setup) for name, each in MEASUREMENTS.items() if name in flags}
    if "predicted" in flags:
        extras["predicted_drafts"] = plan.memory.predicted_drafts
    return {
        "format_version": FORMAT_VERSION,
        "model": plan.config.model,
        "drafter": plan.drafting.description,
        "num_speculative_tokens": plan.settings.num_drafts,
        "synthetic": plan.weights.checkpoint is None,
        "forced_acceptance_length": forced,
        "device": plan.hardware.device.device_kind,
        "dtype": str(plan.place.dtype),
        "kernels": plan.settings.kernels,
        "jax": jax.__version__,
        "read_bandwidth": bandwidth,
        "runs": flags["num_prompts"],
        "max_tokens": flags["max_tokens"],
        **tabulate(timed, bandwidth),
        **extras,
        "notes": race.notes,
    }
