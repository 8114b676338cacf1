import json
import time
from pathlib import Path

import jax

from jspec.bench import command, gpu
from jspec.plan.hardware import Hardware
from tests.bench.conftest import InlineWorker


def test_steps_say_how_they_ended(tmp_path, capsys):
    def run(statement, seconds):
        arguments = ["timeit", "-n", "1", "-r", "1", statement]
        return gpu.run_step(arguments, tmp_path / "log", time.monotonic() + seconds)

    assert run("print('said')", 60) == "passed"
    assert capsys.readouterr().out.startswith("said")
    assert run("1 / 0", 60) == "failed with status 1"
    assert run("import time; time.sleep(600)", 0.2) == "stopped: out of time"
    assert run("pass", 0) == "not run: out of time"


def test_it_refuses_to_run_without_a_gpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(gpu, "Worker", InlineWorker)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert gpu.main(["--out", str(tmp_path / "out")]) == 2
    assert "sees no GPU" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_its_benchmarks_plan_for_an_h100_and_a_failed_step_stops_no_other(
    monkeypatch, tmp_path, capsys
):
    plans = {}

    def run_step(arguments, log, deadline):
        if arguments[:2] == ["jspec", "bench"]:
            plans[log.stem], _ = command._plan(command._parser().read(arguments[2:]))
        log.write_text(f"The log of {log.stem}.")
        if log.stem == "wide":
            rounds = {"jspec plain": {"round_seconds": 4}, "jspec pinned K": {"round_seconds": 5}}
            Path(arguments[-1]).write_text(json.dumps({"results": rounds}))
        return "failed with status 1" if log.stem == "drafter" else "passed"

    monkeypatch.setattr(gpu, "run_step", run_step)
    monkeypatch.setattr(Hardware, "find", lambda share, _: Hardware.named("H100", share))
    assert gpu.main(["--allow-cpu", "--out", str(tmp_path)]) == 1
    assert [plan.settings.num_drafts for plan in plans.values()] == [7, 7]
    assert type(plans["drafter"].drafting.module).__name__ == "DSpark"
    summary = (tmp_path / "summary.txt").read_text()
    assert "The log of attention." in summary
    assert "1.25x" in summary and summary in capsys.readouterr().out
    assert [line.split()[0] for line in summary.splitlines() if "passed" in line] == [
        *("wide", "attention", "tests")
    ]
