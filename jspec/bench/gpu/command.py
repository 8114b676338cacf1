"""Time a GPU from a checkout, in one command, with no network and no install."""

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

from jspec.bench.gpu import report
from jspec.bench.gpu.cases import PEER, STEPS, Setup, Sizes, make_setups
from jspec.bench.gpu.waves import OUT_OF_TIME, find_device, pack, run_wave, survey, workers_until
from jspec.bench.startup import ROOT, environment
from jspec.cli.flags import Parser, run_command
from jspec.utils.errors import JspecError, SetupError

_CONFIGS = {
    "model": "Qwen--Qwen3-8B",
    "drafter": "SpecForge--qwen3-8b-dspark",
    "experts": "Qwen--Qwen3-30B-A3B-FP8",
}
_USUAL_STEPS, _LONG_STEPS = (*STEPS, "attention"), ("startup", "tests")
_PACKAGES = {
    PEER: ("torch",),
    "tests": ("pytest", "hypothesis", "scipy", "torch", "compressed_tensors"),
}
_NO_TIME = "not run: out of time"


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(_parser().read(argv)))


def _parser() -> Parser:
    parser = Parser("python -m jspec.bench.gpu", __doc__)
    add = parser.add_argument
    help = "where logs, figures and traces go (default: gpu-results)"
    add("--out", type=Path, default=Path("gpu-results"), metavar="DIR", help=help)
    help = f"run only these: {', '.join(_USUAL_STEPS)}; or, on request, {', '.join(_LONG_STEPS)}"
    add("--steps", nargs="+", choices=_USUAL_STEPS + _LONG_STEPS, metavar="NAME", help=help)
    help = "stop whatever still runs after this long (default: 570)"
    add("--seconds", type=int, default=570, metavar="N", help=help)
    for name, config in _CONFIGS.items():
        help = f"a folder with a config.json (default: tests/configs/{config})"
        add(f"--{name}", type=Path, metavar="DIR", help=help)
    add("--allow-cpu", action="store_true", help="run without a GPU, to try a small model")
    add("--show", action="store_true", help="run nothing, and print the results that --out holds")
    return parser


def _run(flags: dict[str, Any]) -> int:
    deadline, out = time.monotonic() + flags["seconds"], flags["out"].resolve()
    if "show" in flags:
        print(report.format_results(report.load(out)))
        return 0
    folders = {
        name: flags.get(name, ROOT / "tests" / "configs" / config).resolve()
        for name, config in _CONFIGS.items()
    }
    # Beside another model, the default one with experts would be out of place.
    with_experts = "experts" in flags or "model" not in flags
    steps = flags.get("steps") or [s for s in _USUAL_STEPS if s != "experts" or with_experts]
    for name, folder in folders.items():
        if not (folder / "config.json").is_file() and (name != "experts" or name in steps):
            raise SetupError(f"{folder} has no config.json. Run this in a checkout of jspec.")

    sizes = Sizes.fitting(folders["model"])
    results = report.blank_results(shrink=sizes.shrink, **{k: str(v) for k, v in folders.items()})
    with workers_until(deadline, 1) as [worker]:
        try:
            results |= worker.evaluate(find_device)
            if results["platform"] != "gpu" and "allow_cpu" not in flags:
                raise SetupError("JAX sees no GPU. Install jspec's cuda extra, on a host with one.")
            setups = {s.name: s for s in make_setups(sizes, **folders, out=_made(out))}
            wanted = {name for step in steps for name in STEPS.get(step, ())}
            results |= worker.evaluate(survey, [setups[name] for name in setups if name in wanted])
        except JspecError as error:
            if time.monotonic() < deadline:
                raise
            raise SetupError("Time ran out before anything started. Raise --seconds.") from error

    outcomes = results["outcomes"]
    for step in steps:
        if missing := [p for p in _PACKAGES.get(step, ()) if importlib.util.find_spec(p) is None]:
            outcomes[step] = f"not run: it needs {', '.join(missing)}"
    needs = {name: size for name, size in results["needs"].items() if name not in outcomes}
    try:
        for wave in pack(needs, results["budget"]):
            if time.monotonic() < deadline:
                print(f"== {', '.join(wave)}", flush=True)
                run_wave([setups[name] for name in wave], results, out, deadline)
                report.save(results, out)
            else:
                outcomes |= dict.fromkeys(wave, _NO_TIME)
        for step, command in _commands(setups["dspark"], out).items():
            if step in steps and step not in outcomes:
                print(f"== {step}", flush=True)
                outcomes[step] = run_step(command, out / f"{step}.log", deadline)
        if outcomes.get("attention") == "passed":
            results["attention"] = (out / "attention.log").read_text().strip()
        if outcomes.get("startup") == "passed":
            results["startup"] = json.loads((out / "startup.json").read_text())["startup"]
    finally:
        report.save(results, out)
    print("== Summary", report.format_results(results), sep="\n")
    return int(set(outcomes.values()) != {"passed"})


def _made(out: Path) -> Path:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot make {out} ({error.strerror}). Give another --out.") from error
    return out


def _commands(drafted: Setup, out: Path) -> dict[str, list[str]]:
    """The steps that are commands of their own."""
    startup = "jspec bench --load-format dummy --num-prompts 1 --contenders pinned --startup"
    model, speculative = drafted.keywords["model"], drafted.keywords["speculative_config"]
    workers = ["-n", str(min(os.cpu_count() or 1, 8))] if importlib.util.find_spec("xdist") else []
    return {
        "attention": ["jspec.bench.attention"],
        "startup": [
            *startup.split(),
            *("--max-num-batched-tokens", "512", "--model", model, "-sc", json.dumps(speculative)),
            *("--json", str(out / "startup.json")),
        ],
        "tests": ["pytest", "-q", "-m", "gpu", "-o", "addopts=--import-mode=importlib", *workers],
    }


def run_step(arguments: list[str], log: Path, deadline: float) -> str:
    """Run a module, show its output, and say how it ended."""
    if time.monotonic() >= deadline:
        return _NO_TIME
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
        outcome = OUT_OF_TIME
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its workers too, which hold the GPU.
        process.wait()
    print(log.read_text(errors="replace"), flush=True)
    return outcome
