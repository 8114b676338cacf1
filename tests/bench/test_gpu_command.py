import json
import os
import re
import subprocess
import sys
import time

import pytest

from jspec.bench.gpu import cases, command, report, waves
from jspec.bench.startup import ROOT, environment
from jspec.utils.errors import JspecError
from tests import tiny

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_hidden_layers": 1,
    "vocab_size": 256,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def run_small(tmp_path, *flags):
    """The whole command on the real configs, made tiny. pydantic and FastAPI are out of reach."""
    dspark = json.loads((tiny.CONFIGS / "SpecForge--qwen3-8b-dspark/config.json").read_text())
    block = dspark["dflash_config"] | {
        "mask_token_id": 1,
        "target_layer_ids": [0],
        "markov_rank": 8,
    }
    changes = {
        "model": {},
        "drafter": {
            "dflash_config": block,
            "layer_types": ["full_attention"],
            "num_target_layers": 1,
        },
        "experts": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    }
    for name, config in command._CONFIGS.items():
        folder = tiny.copy(tiny.CONFIGS / config, tmp_path / name, **SIZES, **changes[name])
        flags += f"--{name}", folder
    blocker = "import sys; sys.modules.update(pydantic=None, fastapi=None)"
    (tmp_path / "sitecustomize.py").write_text(blocker)
    variables = environment(HF_HUB_OFFLINE="1", JAX_PLATFORMS="cpu")
    variables["PYTHONPATH"] += os.pathsep + str(tmp_path)
    line = [
        sys.executable,
        "-m",
        "jspec.bench.gpu",
        "--allow-cpu",
        "--out",
        tmp_path / "out",
        *flags,
    ]
    return subprocess.run(line, cwd=ROOT, env=variables, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.extended
def test_it_measures_every_row_of_the_table(tmp_path, capsys):
    done = run_small(tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "unmeasured" not in done.stdout and "TFLOP/s" in done.stdout
    assert re.search(r"one request, plain +147 to 163 +170 +[\d,]+ +[\d,]+ +[\d.]+%", done.stdout)

    results = json.loads((tmp_path / "out/results.json").read_text())
    ours = results["jspec"]
    assert ours.keys() == {*report._TARGETS, "chain"}  # The tree is measured against it.
    assert results["transformers"].keys() == {"plain", "prefill"}
    for name in (
        "dspark",
        "dspark, sampled",
    ):  # Prefill gives one, five rounds six each, and one the last.
        assert ours[name]["tokens_per_round"] == pytest.approx(32 / 7)
    assert ours["wide"]["tokens_per_round"] == 1
    assert ours["prefill"]["cached_prompt_tokens"] == 0
    assert ours["256 requests"]["cached_prompt_tokens"] == 16 * 48
    assert all(figures["kernels"][0]["count"] for figures in ours.values())
    assert all(kind in (tmp_path / f"out/{kind}.log").read_text() for kind in ("fp8", "int4"))

    assert command.main(["--show", "--out", str(tmp_path / "out")]) == 0
    summary = (tmp_path / "out/summary.txt").read_text()
    assert capsys.readouterr().out == summary and done.stdout.endswith(summary)


@pytest.mark.slow
def test_an_engine_that_fails_stops_no_other(tmp_path):
    config = {"model_type": "qwen3", **SIZES}
    (tmp_path / "config.json").write_text(json.dumps(config))
    setups = cases.make_setups(cases.Sizes(64), *[tmp_path] * 4)
    good, bad = (setup for setup in setups if setup.name in ("fp8", "int4"))
    bad.keywords["dtype"] = "float13"
    results = report.blank_results(platform="cpu")
    waves.run_wave([bad, good], results, tmp_path, time.monotonic() + 600)
    assert results["outcomes"]["fp8"] == "passed" and list(results["jspec"]) == ["fp8"]
    assert "float13" in results["outcomes"]["int4"]
    assert "Traceback" in (tmp_path / "int4.log").read_text()


def test_a_worker_is_ended_at_the_deadline():
    with waves.workers_until(time.monotonic() + 0.1, 1) as [worker], pytest.raises(JspecError):
        worker.evaluate(time.sleep, 600)


def test_engines_share_a_wave_while_memory_lasts():
    needs = {name: size * 2**30 for name, size in zip("abcde", (20, 70, 30, 24, 22), strict=True)}
    assert waves.pack(needs, 75 * 2**30) == [["a", "c", "e"], ["b"], ["d"]]


def test_commands_say_how_they_ended(tmp_path, capsys):
    def run(statement, seconds):
        arguments = ["timeit", "-n", "1", "-r", "1", statement]
        return command.run_step(arguments, tmp_path / "log", time.monotonic() + seconds)

    assert run("print('said')", 60) == "passed"
    assert capsys.readouterr().out.startswith("said")
    assert run("1 / 0", 60) == "failed with status 1"
    assert run("import time; time.sleep(600)", 0.2) == "stopped: out of time"
    assert run("pass", 0) == "not run: out of time"


@pytest.mark.slow
def test_it_refuses_to_run_without_a_gpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert command.main(["--out", str(tmp_path / "out")]) == 2
    assert "sees no GPU" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_it_shows_what_the_first_version_stored(tmp_path, capsys):
    def stored(plain, pinned, **more):
        rates = {"jspec plain": plain, "jspec pinned K": pinned}
        results = {name: {"decode_tokens_per_second": rate} for name, rate in rates.items()}
        about = {"model": "m", "device": "H100", "jax": "0.11.2", "read_bandwidth": 2466e9}
        return json.dumps({"format_version": 1, **about, "results": results, **more})

    show = ["--show", "--out", str(tmp_path)]
    assert command.main(show) == 2 and "holds no results" in capsys.readouterr().err
    more = {
        "traces": {"jspec plain": {"idle_share": 0.021}},
        "startup": {"jspec pinned K": {"first": {"compile_seconds": 61}}},
    }
    (tmp_path / "drafter.json").write_text(stored(133, 640, **more))
    (tmp_path / "wide.json").write_text(stored(133, 106.4))
    assert command.main(show) == 0
    shown = capsys.readouterr().out
    assert all(
        re.search(part, shown) for part in (r"170 +133 +2.1%", "800 +640", "1.25x", "61.0 s")
    )
    (tmp_path / "results.json").write_text("{")
    assert command.main(show) == 2 and "damaged" in capsys.readouterr().err
