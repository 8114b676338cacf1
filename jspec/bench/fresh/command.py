"""The README's command, as a newcomer runs it."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from jspec.api.config.speculative import DefaultDrafts
from jspec.bench.fresh.setup import Setup
from jspec.bench.startup import environment
from jspec.utils.console import align, progress
from jspec.utils.errors import JspecError

HELP = "run the README's command twice with the drafter, and twice without"
_PROMPT = "Why is the sky blue?"
_SUMMARY = re.compile(r"(\d+) tokens in ([\d.]+) s: ([\d.]+) tokens/s, ([\d.]+) tokens per round")


def measure(setup: Setup) -> dict[str, Any]:
    """They sample with one seed, and so write one text. Each keeps a compile cache of its own."""
    options = {"seed": 0, "max_tokens": setup.flags["max_tokens"], **setup.keywords}
    keys = options.pop("speculative_config")
    chosen = {key: value for key, value in keys.items() if not isinstance(value, DefaultDrafts)}
    ways = {"speculative": options | {"speculative_config": chosen}, "plain": options}
    runs: dict[str, Any] = {name: {} for name in ways}
    turns = [(turn, name) for turn in ("first", "second") for name in ways]
    with tempfile.TemporaryDirectory(prefix="jspec-bench-") as caches:
        for turn, name in progress("Running the command", iterable=turns):
            runs[name][turn] = _run(ways[name], f"{caches}/{name}")
    return runs


def lines(figures: dict[str, Any]) -> list[str]:
    rows = [["python -m jspec.generate", "tokens", "tok/s", "tok/round", "whole command"]]
    for name, turns in figures.items():
        for turn, run in turns.items():
            rates = f"{run['tokens_per_second']:.2f}", f"{run['tokens_per_round']:.2f}"
            rows.append(
                [f"{name}, {turn} run", str(run["tokens"]), *rates, f"{run['seconds']:.1f} s"]
            )
    ours, plain = (turns["second"]["tokens_per_second"] for turns in figures.values())
    return [*align(rows), f"  on its second run, speculative against plain: {ours / plain:.2f}x"]


def _run(options: dict[str, Any], cache: str) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "jspec.generate", *_flags(options), _PROMPT]
    variables, began = environment(JAX_COMPILATION_CACHE_DIR=cache), time.perf_counter()
    ended = subprocess.run(command, capture_output=True, text=True, env=variables)
    whole = time.perf_counter() - began
    if ended.returncode or not (summary := _SUMMARY.search(ended.stderr)):
        raise JspecError(f"The command printed no speed: {ended.stderr[-500:]}")
    tokens, seconds, rate, per_round = map(float, summary.groups())
    return {
        "tokens": int(tokens),
        "tokens_per_second": tokens / seconds if seconds > rate else rate,  # By the more digits.
        "tokens_per_round": per_round,
        "seconds": whole,
    }


def _flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif value is not None:
            yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
