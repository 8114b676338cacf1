"""The measurements that start afresh. Clocks are scripted, so a figure has one right value."""

import contextlib
import itertools
import subprocess
from types import SimpleNamespace

import pytest

from jspec import generate
from jspec.bench.backend import Mark, Run
from jspec.bench.fresh import cold, command, waits
from jspec.cli.flags import engine_keywords
from jspec.engine.engine import Engine


@pytest.mark.slow
def test_a_stall_shows_in_its_arrivals_wait_and_in_the_streams_pause(bench, target, monkeypatch):
    now, add, stalls = [0.0], Engine.add, iter([7.0])

    def stalling(engine, sequences):
        sequences = list(sequences)
        now[0] += next(stalls, 0) if sequences[0].params.logprobs else 0
        add(engine, sequences)

    monkeypatch.setattr(Engine, "add", stalling)
    monkeypatch.setattr(waits, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(waits, "_OPTIONS", {"logprobs": {"logprobs": 1}})
    monkeypatch.setattr(waits, "_BATCH_SIZES", (3, 4))
    flags = f"--model {target} --max-num-seqs 4 --num-prompts 0 --max-tokens 2 --waits"
    report = bench(f"{flags} --no-transformers --skip-tokenizer-init")
    arrivals = report["waits"].pop("arrivals")
    assert report["waits"] == {"longest_wait": 7, "longest_pause": 7} and not report["results"]
    assert arrivals.pop("logprobs") == {"wait": 7, "second_wait": 0, "pause": 7}
    assert {seconds for each in arrivals.values() for seconds in each.values()} == {0}
    assert list(arrivals) == ["a prediction", "a prompt of 60 tokens", "a batch of 3"]


def test_a_drafter_settles_in_its_own_time_and_pays_for_its_waits(monkeypatch):
    now, log = [0.0], []

    class Scripted:
        def __init__(self, runs):
            self.runs = runs

        def call(self, method, *_):
            if method == "is_compiling":
                return now[0] < 125
            seconds, waited = next(self.runs)
            now[0] += seconds + waited
            log.append(self)
            return Run([], None, Mark(seconds, 100, 0, 0), 0, waited)

        @contextlib.contextmanager
        def paused(self):
            before = len(log)
            yield
            assert log[before:] == [plain]

    ours = Scripted(itertools.chain([(99, 0), (10, 0), (4, 6)], itertools.repeat((5, 0))))
    plain = Scripted(itertools.repeat((10, 1)))
    monkeypatch.setattr(cold, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    turns = cold._take_turns(ours, plain, ["a", "b"])
    assert [(t.job, t.is_late, t.is_compiling) for t in turns] == [
        ("a", False, True),
        ("b", False, False),
        ("a", True, False),
        ("b", True, False),
    ]
    rates = {"tokens_per_second": 10, "plain_tokens_per_second": 10}
    assert cold._summarise(turns[:2]) == {"answers": 2, **rates}


@pytest.mark.slow
def test_the_cold_drafter_and_the_memory_are_reported(bench, roomy, monkeypatch, capsys):
    monkeypatch.setattr(cold, "SETTLING_SECONDS", 0)
    report = bench(
        f"--model {roomy[0]} --spec-model {roomy[1]} --spec-tokens 1 --max-num-seqs 2 "
        "--num-prompts 0 --max-tokens 4 --no-transformers --cold --memory"
    )
    assert report["cold"]["late"]["answers"] == 8 and "early" not in report["cold"]
    memory, text = report["memory"], capsys.readouterr().out
    assert memory["weights_bytes"] + memory["cache_bytes"] < memory["planned_bytes"]
    assert "from 0 s on" in text and "After every size to 2 rows" in text


def test_the_command_runs_with_the_users_flags_and_one_cache_for_each_way(
    bench, roomy, monkeypatch, capsys
):
    seen, speeds = [], iter(["32.0 s: 2.0", "16.0 s: 4.0", "19.9 s: 3.2", "0.0 s: 1600.0"])

    def run(words, env, **_):
        flags = generate._parser().read(words[4:])
        seen.append((engine_keywords(flags), flags["max_tokens"], env["JAX_COMPILATION_CACHE_DIR"]))
        said = f"64 tokens in {next(speeds)} tokens/s, 1.50 tokens per round"
        return subprocess.CompletedProcess(words, 0, "", said)

    monkeypatch.setattr(command, "subprocess", SimpleNamespace(run=run))
    flags = f"--model {roomy[0]} --spec-method ngram --no-enable-prefix-caching --dtype float32"
    figures = bench(f"{flags} --num-prompts 0 --no-transformers --command")["command"]
    given = {"model": str(roomy[0]), "enable_prefix_caching": False, "dtype": "float32", "seed": 0}
    drafter = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4}}
    assert [each[:2] for each in seen[:2]] == [(given | drafter, 64), (given, 64)]
    assert seen[:2] == seen[2:] and seen[0][2] != seen[1][2]
    assert [runs["second"]["tokens_per_second"] for runs in figures.values()] == [64 / 19.9, 1600]
    assert "speculative against plain: 0.00x" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.extended
def test_compiling_is_timed_at_two_depths(bench, checkpoint):
    model = checkpoint("gemma3_text")
    report = bench(f"--model {model} --max-num-seqs 1 --num-prompts 0 --depth --no-transformers")
    assert list(report["depth"]) == ["8", "80"]
    assert all(each["cpu_seconds"] > 0 for each in report["depth"].values())
