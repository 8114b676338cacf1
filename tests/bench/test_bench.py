import json

import jax.numpy as jnp
import pytest

from jspec.__main__ import main
from jspec.bench import command
from jspec.bench.agreement import Disagreement, check_agreement
from jspec.bench.contenders import Run
from jspec.bench.edits import compare
from jspec.bench.report import summarise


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


def test_figures_follow_from_the_arrivals():
    run = Run(prompt_length=100)
    run.record(2.0, [1, 2], rounds=1, bytes_read=50)
    run.record(5.0, [3] * 6, rounds=3, bytes_read=150)
    assert summarise([run], {"peak": 7}, bandwidth=100) == {
        "decode_tokens_per_second": 2,
        "prefill_tokens_per_second": 50,
        "tokens_per_round": 2,
        "time_to_first_token": 2,
        "bandwidth_share": 0.5,
        "peak_bytes": 7,
    }


def test_an_edit_is_counted_as_a_diff_would():
    counted = compare([1, 2, 3, 4, 5, 6, 7], [1, 9, 9, 3, 4, 7])
    assert [counted[key] for key in ("kept", "inserted", "deleted", "places")] == [4, 2, 3, 2]


@pytest.mark.slow
def test_editing_is_timed_with_and_without_a_prediction(checkpoint, tmp_path, capsys):
    flags = f"--model {checkpoint(max_position_embeddings=1024)} --num-prompts 1 --max-tokens 8"
    flags += f" --predicted --no-transformers --json {tmp_path}/out.json"
    assert main(["bench", *flags.split()]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert list(report["results"]) == ["jspec plain", "jspec predicted"]
    [edit] = report["edits"]
    assert edit["kept"] + edit["inserted"] == edit["answer_tokens"] == 8
    assert f"{edit['deleted']} deleted" in capsys.readouterr().out


def test_no_timing_is_reported_when_outputs_disagree(target, tmp_path, monkeypatch, capsys):
    def disagree(*_):
        raise Disagreement("They differ.")

    monkeypatch.setattr(command, "_race", disagree)
    flags = f"--model {target} --num-prompts 1 --max-tokens 4 --json {tmp_path}/out.json"
    assert main(["bench", *flags.split()]) == 1
    assert capsys.readouterr().out == ""
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_every_contender_runs(target, sibling, tmp_path, capsys):
    flags = f"--model {target} --spec-model {sibling} --num-prompts 2 --max-tokens 12"
    assert (
        main(["bench", *flags.split(), "--larger-pool", "--json", str(tmp_path / "out.json")]) == 0
    )
    report, table = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    assert report["format_version"] == 1
    assert len(report["results"]) == 5
    usual, larger = (report["results"][f"jspec{n}"] for n in (" speculative", ", 8x the pages"))
    assert larger["cache_bytes"] == 8 * usual["cache_bytes"]
    for name, figures in report["results"].items():
        assert name in table
        assert figures["identical_outputs"] == 2
        assert (figures["tokens_per_round"] == 1) == name.endswith("plain")
