"""The GPU benchmarks and tests of a checkout, in one command, with no network and no install."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jspec.bench.backends import FORCED, PINNED, PLAIN
from jspec.bench.startup import ROOT, environment
from jspec.bench.worker import Worker
from jspec.cli.flags import Parser, run_command
from jspec.utils.console import align
from jspec.utils.errors import SetupError

_CONFIGS = ROOT / "tests" / "configs"
_DRAFTS, _ACCEPTED = 7, 6
_STEPS = ("drafter", "wide", "attention", "tests")
_TEST_PACKAGES = ("pytest", "hypothesis", "scipy", "torch")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(_parser().read(argv)))


def _parser() -> Parser:
    parser = Parser("python -m jspec.bench.gpu", __doc__)
    add = parser.add_argument
    help = "where logs, figures and traces go (default: gpu-results)"
    add("--out", type=Path, default=Path("gpu-results"), metavar="DIR", help=help)
    help = f"run only these: {', '.join(_STEPS)}"
    add("--steps", nargs="+", choices=_STEPS, default=_STEPS, metavar="NAME", help=help)
    help = "stop whatever still runs after this long (default: 570)"
    add("--seconds", type=int, default=570, metavar="N", help=help)
    for flag, config in ("--model", "Qwen--Qwen3-8B"), ("--drafter", "SpecForge--qwen3-8b-dspark"):
        help = f"a folder with a config.json (default: tests/configs/{config})"
        add(flag, type=Path, default=_CONFIGS / config, metavar="DIR", help=help)
    add("--allow-cpu", action="store_true", help="run without a GPU, to try a small model")
    return parser


def _run(flags: dict[str, Any]) -> int:
    deadline, out = time.monotonic() + flags["seconds"], flags["out"].resolve()
    for folder in flags["model"], flags["drafter"]:
        if not (folder / "config.json").is_file():
            raise SetupError(f"{folder} has no config.json. Run this in a checkout of jspec.")
    if "allow_cpu" not in flags:
        with Worker() as worker:  # This process would hold on to the GPU's memory.
            if worker.evaluate(jax.default_backend) != "gpu":
                raise SetupError("JAX sees no GPU. Install jspec's cuda extra, on a host with one.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot make {out} ({error.strerror}). Give another --out.") from error

    commands = _commands(flags["model"].resolve(), flags["drafter"].resolve(), out)
    missing = [name for name in _TEST_PACKAGES if importlib.util.find_spec(name) is None]
    outcomes = {}
    for step in filter(flags["steps"].__contains__, _STEPS):
        print(f"== {step}", flush=True)
        if step == "tests" and missing:
            outcomes[step] = f"not run: they need {', '.join(missing)}"
        else:
            outcomes[step] = run_step(commands[step], out / f"{step}.log", deadline)
    reports = {
        step: json.loads((out / f"{step}.json").read_text())
        for step in ("drafter", "wide")
        if outcomes.get(step) == "passed"
    }
    lines = ["== Summary. Weights are random, and acceptance is synthetic."]
    lines += align([*_figures(**reports), *map(list, outcomes.items())])
    if outcomes.get("attention") == "passed":
        lines += ["", (out / "attention.log").read_text().strip()]
    (out / "summary.txt").write_text("\n".join(lines) + "\n")
    print(*lines, sep="\n")
    return int(set(outcomes.values()) != {"passed"})


def _commands(model: Path, drafter: Path, out: Path) -> dict[str, list[str]]:
    def bench(step: str, forced: int, **keys: Any) -> list[str]:
        speculative = json.dumps({"num_speculative_tokens": _DRAFTS, FORCED: forced, **keys})
        flags = "jspec bench --load-format dummy --num-prompts 2 --max-tokens 256"
        flags += " --max-num-batched-tokens 512"  # Longer passes would only be compiled.
        files = "--model", str(model), "--json", str(out / f"{step}.json")
        return [*flags.split(), "--contenders", "pinned", "-sc", speculative, *files]

    workers = ["-n", "4"] if importlib.util.find_spec("xdist") else []
    return {
        "drafter": [
            *bench("drafter", _ACCEPTED, model=str(drafter)),
            *("--startup", "--trace", str(out / "traces")),
        ],
        # Lookup costs next to nothing, so its round is the target's pass over every position.
        "wide": bench("wide", 1, method="ngram"),
        "attention": ["jspec.bench.attention"],
        "tests": ["pytest", "-q", "-m", "gpu", "-o", "addopts=--import-mode=importlib", *workers],
    }


def run_step(arguments: list[str], log: Path, deadline: float) -> str:
    """Run a module, show its output, and say how it ended."""
    if time.monotonic() >= deadline:
        return "not run: out of time"
    command = [sys.executable, "-m", *arguments]
    variables = environment(HF_HUB_OFFLINE="1", TQDM_DISABLE="1", PYTHONUNBUFFERED="1")
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdout=file, stderr=file, start_new_session=True
        )
    try:
        status = process.wait(deadline - time.monotonic())
        outcome = f"failed with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        outcome = "stopped: out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its workers too, which hold the GPU.
        process.wait()
    print(log.read_text(errors="replace"), flush=True)
    return outcome


def _figures(drafter: Any = None, wide: Any = None) -> list[list[str]]:
    rows = []
    if drafter:
        labels = {PLAIN: "plain", PINNED: f"K = {_DRAFTS}, forced length {_ACCEPTED}"}
        for name, label in labels.items():
            rate = drafter["results"][name]["decode_tokens_per_second"]
            idle = drafter["traces"][name]["idle_share"]
            rows.append([f"one request, {label}", f"{rate:.0f} tokens/s"])
            rows.append(["  device idle", "not in the trace" if idle is None else f"{idle:.1%}"])
        cold, cached = drafter["startup"][PINNED].values()
        waits = f"{cold['compile_seconds']:.1f} s and {cached['compile_seconds']:.1f} s"
        rows.append(["compiling before the first token, cold and cached", waits])
    if wide:
        one, many = (wide["results"][name]["round_seconds"] for name in (PLAIN, PINNED))
        rows.append([f"a round over {_DRAFTS + 1} positions, against 1", f"{many / one:.2f}x"])
    return rows


if __name__ == "__main__":
    sys.exit(main())
