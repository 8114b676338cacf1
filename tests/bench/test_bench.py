import json
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

from jspec.__main__ import main
from jspec.bench import command
from jspec.bench.agreement import Disagreement, check_agreement
from jspec.bench.backend import Job, Mark, Request, Run
from jspec.bench.edits import compare
from jspec.bench.figures import summarise
from jspec.bench.hugging_face import Transformers
from jspec.bench.runner import Result
from jspec.bench.trace import uncovered_share
from jspec.bench.workloads import Workload
from tests import learned, tiny


def agree(actual, dtype, gap):
    def next_logprobs(tokens):
        assert tokens == [9, 1]
        return {2: -1.0, 3: -1.0 - gap}

    return check_agreement("peer", [9], [1, 2, 5], actual, jnp.dtype(dtype), next_logprobs)


def test_outputs_may_part_only_at_a_sixteen_bit_near_tie():
    assert agree([1, 2, 5], "float32", 9) is True
    assert agree([1, 3, 7], "bfloat16", 0.1) is False
    for case in [
        ([1, 3, 7], "float32", 0.0),
        ([1, 3, 7], "float16", 0.1),
        ([1, 3, 7], "bfloat16", 0.5),
        ([1, 4, 7], "bfloat16", 0.0),
        ([1, 2], "bfloat16", 0.0),
    ]:
        with pytest.raises(Disagreement, match="peer"):
            agree(*case)


def test_figures_follow_from_the_marks():
    workload = Workload("batches", "", [Job([Request([0] * 60, 9), Request([0] * 40, 9)])])
    run = Run([], Mark(2.0, 4, 1, 50), Mark(5.0, 10, 3, 200), request_rounds=5, compile_seconds=9)
    assert summarise(workload, Result([run], {"peak": 7}, 2), bandwidth=100) == {
        "decode_tokens_per_second": 2,
        "prefill_tokens_per_second": 50,
        "job_tokens_per_second": 2,
        "tokens_per_round": 2,
        "round_seconds": 1.5,
        "time_to_first_token": 2,
        "seconds": 5,
        "compile_seconds": 9,
        "bandwidth_share": 0.5,
        "peak_bytes": 7,
        "identical_outputs": 2,
    }


def test_idle_time_is_what_no_operation_covers():
    assert uncovered_share([(16, 20), (0, 4), (8, 13), (11, 12)], began=10) == 0.3
    assert uncovered_share([(0, 4)], began=10) is None


def test_an_edit_is_counted_as_a_diff_would():
    counted = compare([1, 2, 3, 4, 5, 6, 7], [1, 9, 9, 3, 4, 7])
    assert [counted[key] for key in ("kept", "inserted", "deleted", "places")] == [4, 2, 3, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-tokens 1", "--max-tokens is 1. Give at least 2"),
        ("--batch-sizes 4 0", "--batch-sizes is 0"),
        ("--num-prompts 0", "at least --num-prompts 1"),
        ("--num-prompts 0 --waits --trace t", "at least --num-prompts 1"),
        ("--cold", "--cold needs a drafter"),
        ("--command --spec-method ngram --skip-tokenizer-init", "--command needs a tokenizer"),
        ("--waits --max-num-seqs 1", "beside a stream"),
        ("--max-prompt-tokens 8", "applies to batches"),
        ("--batch-sizes 8 --max-num-seqs 2", "Raise --max-num-seqs"),
        ("--context-lengths 1000000000", "needs 1000000064 tokens of context"),
        ("--contenders fastest", "invalid choice"),
        ("--contenders pinned", "pinned: it needs a drafter"),
        ("--contenders wrong --spec-method ngram", "wrong: it needs a drafter with weights"),
        ("--contenders transformers --load-format dummy", "cannot share random"),
        ("--contenders transformers --no-transformers", "contradicts"),
        ("--llama-cpp .", "no llama-server in ."),
        ("--plot out.txt", "End its name with .png"),
        ("--plot absent/out.png", "Cannot write"),
        ("--plot out.png", "needs matplotlib. Install jspec's bench extra"),
        ("--trace absent/deeper", "Cannot write in"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(
    roomy, flags, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(command, "_measure")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "--model", str(roomy[0]), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_predictions_may_be_timed_with_a_drafter_as_the_model(checkpoint, tmp_path):
    target = checkpoint(num_hidden_layers=7)
    drafter = learned.save(tmp_path, "dspark-glm", target)
    _, keywords = command._plan({"model": str(drafter), "predicted": True})
    assert (keywords["model"], keywords["speculative_config"]["model"]) == (
        str(target),
        str(drafter),
    )


def test_no_timing_is_reported_when_outputs_disagree(bench, roomy, tmp_path, monkeypatch, capsys):
    run = Transformers.run

    def spoiled(self, job):
        result = run(self, job)
        result.outputs[-1][-1] += 1
        return result

    monkeypatch.setattr(Transformers, "run", spoiled)
    flags = f"--model {roomy[0]} --num-prompts 0 --batch-sizes 2 --max-tokens 4"
    assert main(["bench", *flags.split(), "--json", str(tmp_path / "out.json")]) == 1
    said = capsys.readouterr()
    assert said.out == "" and "transformers plain chose token" in said.err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_editing_is_timed_with_and_without_a_prediction(bench, roomy, capsys):
    report = bench(
        f"--model {roomy[0]} --num-prompts 1 --max-tokens 8 --predicted --no-transformers"
    )
    assert list(report["results"]) == ["jspec plain", "jspec predicted"]
    [edit] = report["edits"]
    assert edit["kept"] + edit["inserted"] == edit["answer_tokens"] == 8
    assert f"{edit['deleted']} deleted" in capsys.readouterr().out


@pytest.mark.slow
def test_one_run_serves_every_sweep(bench, roomy, tmp_path, capsys):
    target = tiny.copy(roomy[0], tmp_path / r"$\frac$")  # matplotlib would take it for TeX.
    report = bench(
        f"--model {target} --spec-model {roomy[1]} --spec-tokens 1 --num-prompts 2 --max-tokens 12 "
        "--batch-sizes 2 --max-prompt-tokens 16 --context-lengths 5 70 --scaling --larger-pool "
        "--contenders pinned wrong one-round transformers assisted "
        f"--plot {tmp_path}/plot.svg --trace {tmp_path}/traces"
    )
    results, text, [batch] = report["results"], capsys.readouterr().out, report["batches"]
    assert len(results) == 7 and all(name in text for name in results)
    assert set(results) - set(batch["results"]) == {"transformers assisted"}
    for table in {**report, "requests": 2}, batch, *report["contexts"], *report["scaling"]:
        for figures in table["results"].values():
            assert figures["identical_outputs"] == table["requests"]
            assert figures["compile_seconds"] == 0
    for name, figures in results.items():
        assert (figures["tokens_per_round"] == 1) == name.endswith(("plain", "wrong drafter"))
    usual, larger = (results[f"jspec{name}"] for name in (" pinned K", ", 8x the pages"))
    assert larger["cache_bytes"] == 8 * usual["cache_bytes"]

    assert (batch["prompt_tokens"], batch["output_tokens"]) == (14 + 4, 12 + 6)
    assert [table["prompt_tokens"] for table in report["contexts"]] == [5, 70]
    sizes = [(table["requests"], table["output_tokens"]) for table in report["scaling"]]
    assert sizes == [(2, 18), (20, 180), (2, 180)]

    assert f"<!-- {str(target)[:20]}" in (tmp_path / "plot.svg").read_text()
    trace = report["traces"]["jspec pinned K"]
    [file] = Path(trace["folder"]).rglob("*.xplane.pb")
    assert b"/propose/" in file.read_bytes() and 0 <= trace["idle_share"] <= 1


@pytest.mark.slow
def test_forced_acceptance_is_labelled_and_not_checked(bench, roomy, capsys):
    keys = {"method": "ngram", "synthetic_acceptance_length": 3}
    flags = f"--model {roomy[0]} --load-format dummy --num-prompts 1 --max-tokens 13"
    report = bench(f"{flags} --contenders pinned", "-sc", json.dumps(keys))
    figures = report["results"]["jspec pinned K"]
    assert figures["tokens_per_round"] == 13 / 5  # Prefill gives one, and four rounds three each.
    assert figures["identical_outputs"] is None
    assert "Synthetic: weights are random" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.as_shipped
@pytest.mark.extended
def test_contenders_and_fresh_starts_have_processes_of_their_own(roomy, tmp_path, capsys):
    flags = f"--model {roomy[0]} --num-prompts 1 --max-tokens 4 --max-num-batched-tokens 32"
    assert main(["bench", *flags.split(), "--startup", "--json", str(tmp_path / "out.json")]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["format_version"] == 1
    assert [figures["identical_outputs"] for figures in report["results"].values()] == [1, 1]
    starts = {name: list(turns) for name, turns in report["startup"].items()}
    assert starts == {"jspec plain": ["first", "second"], "transformers plain": ["second"]}
    assert "x transformers' time" in capsys.readouterr().out
