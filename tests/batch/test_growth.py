"""Jobs whose input changes between runs, and shards that become one job."""

import hashlib
import json
import random
import signal
from pathlib import Path

import fsspec
import pandas
import pytest

from jspec import RequestError
from jspec.__main__ import main
from jspec.batch.job import BatchJob
from jspec.batch.layouts import Plain
from tests.batch.jobs import ROWS, results, texts, write

FEW = [row | {"max_tokens": 3} for row in ROWS[:8]]


def answers(name):
    if not name.endswith(".parquet"):
        return [(row["id"], row.get("text")) for row in results(name)]
    with fsspec.open(name) as file:
        return [(row.id, row.generated_text) for row in pandas.read_parquet(file).itertuples()]


@pytest.mark.parametrize("store", ["", "memory://"])
@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_only_new_and_changed_rows_run(job, ran, tmp_path, capsys, store, name):
    def run(rows, *flags):
        write(job.input, rows)
        ran.clear()
        return job(out, "--seed", "1", *flags), ran

    out = f"{store}{tmp_path}/{name}"
    assert run(FEW[:4], "--limit", "2") == (0, [1, 2])
    assert run(FEW[:5]) == (0, [3, 4, 5])
    assert run([FEW[5], *FEW[:5]]) == (0, [1])
    before = answers(out)
    changed = [FEW[5], FEW[0] | {"prompt": "other"}, *FEW[2:5]]
    assert run(changed) == (2, []) and answers(out) == before
    assert "2 of its rows are changed or gone, such as row 2" in capsys.readouterr().err
    assert run(changed, "--redo-changed") == (0, [2])
    assert run(changed) == (0, [])
    assert job(tmp_path / "whole", "--seed", "1") == 0
    assert answers(out) == answers(str(tmp_path / "whole"))


def test_no_edit_or_interruption_gives_a_row_anothers_answer(job, tmp_path, monkeypatch):
    """Rows have no ids, and many ask the same. The answer to each is its prompt's length."""
    rng, step, out, rows = random.Random(0), BatchJob._step, tmp_path / "out", []
    statuses = []

    def interrupted(self):
        step(self)
        if rng.random() < 0.25:
            signal.raise_signal(signal.SIGTERM)
            monkeypatch.setattr(BatchJob, "_step", step)

    for _ in range(12):
        for _ in range(3):
            place = rng.randint(0, len(rows))
            rows[place : place + rng.randint(0, 1)] = ["z" * rng.randint(1, 4)] * rng.randint(1, 6)
        write(job.input, [{"prompt": row} for row in rows])
        monkeypatch.setattr(BatchJob, "_step", interrupted)
        statuses.append(job(out, "--raw", "--max-tokens", "1", "--redo-changed"))
        found = [(row["row"], row["prompt_tokens"]) for row in results(out)]
        whole = list(enumerate(map(len, rows), 1))
        assert len({*found}) == len(found) and {*found} <= {*whole}
        assert statuses[-1] or found == whole
    assert {*statuses} == {0, 143}


def test_errors_run_again_when_corrected_or_asked_for(job, ran, tmp_path, monkeypatch):
    def flaky(self, row, content):
        if row.number == 3:
            raise RequestError("Not now.")
        return read(self, row, content)

    read, out = Plain.read, tmp_path / "out"
    write(job.input, [FEW[0], "{", FEW[2]])
    with monkeypatch.context() as patch:
        patch.setattr(Plain, "read", flaky)
        assert job(out) == 3
    write(job.input, FEW[:3])
    assert (job(out), ran[3:]) == (3, [2])
    assert (job(out, "--retry-errors"), ran[4:]) == (0, [3])
    assert [name for name, _ in texts(out)] == ["r0", "r1", "r2"]


def test_a_folder_grows_by_files(job, ran, tmp_path, capsys):
    job.input = tmp_path / "in"
    job.input.mkdir()
    for name, rows in ("part-10.jsonl", [FEW[1], "{"]), ("_SUCCESS", []), ("README.md", []):
        write(job.input / name, rows)
    assert job(tmp_path / "out") == 3
    write(job.input / "part-9.jsonl", FEW[:1])
    assert (job(tmp_path / "out"), ran) == (3, [1, 2, 1])
    first, second, bad = results(tmp_path / "out")
    assert (first["id"], second["id"], second["row"]) == ("r0", "r1", 2)
    assert (bad["row"], bad["line"], Path(bad["file"]).name) == (3, 2, "part-10.jsonl")
    assert job(job.input / "out.jsonl") == 2 and "part of it" in capsys.readouterr().err


def test_a_table_is_not_made_again_without_its_answers(job, tmp_path, capsys):
    write(job.input, FEW[:1])
    out = tmp_path / "out.csv"
    assert job(out) == 0
    before = out.read_bytes()
    out.unlink()
    assert job(out) == 0 and out.read_bytes() == before and len(job.loads) == 1
    Path(f"{out}.answers.jsonl").unlink()
    assert job(out) == job(out) == 2 and out.read_bytes() == before
    assert "has lost its" in capsys.readouterr().err


def test_output_of_format_version_2_resumes_and_then_grows(job, ran, tmp_path, capsys):
    write(job.input, FEW[:3])
    out = tmp_path / "out"
    assert job(out) == 0
    whole, record = texts(out), json.loads(Path(f"{out}.job.json").read_text())
    write(out, [{key: value for key, value in results(out)[2].items() if key != "row_key"}])
    del record["output_format"]
    digest = hashlib.sha256(job.input.read_bytes()).hexdigest()
    record |= {"format_version": 2, "input_sha256": digest, "input_format": "jsonl"}
    Path(f"{out}.job.json").write_text(json.dumps(record))
    write(job.input, FEW[:4])
    assert job(out) == 2 and "Run it once with that input" in capsys.readouterr().err
    write(job.input, FEW[:3])
    assert (job(out), ran[3:], texts(out)) == (0, [1, 2], whole)
    write(job.input, FEW[:4])
    assert (job(out), ran[5:]) == (0, [4])


def test_an_older_job_with_a_field_that_is_now_refused_resumes_twice(job, tmp_path):
    write(job.input, FEW[:1])
    out = tmp_path / "out"
    assert job(out) == 0
    write(job.input, [FEW[0] | {"tool_choice": "none"}])
    digest, record = hashlib.sha256(job.input.read_bytes()).hexdigest(), Path(f"{out}.job.json")
    older = {"format_version": 2, "input_sha256": digest, "input_format": "jsonl"}
    record.write_text(json.dumps(json.loads(record.read_text()) | older))
    assert (job(out), job(out)) == (0, 0)


def test_a_rows_key_is_the_same_in_every_release(job, tmp_path):
    write(job.input, [{"prompt": "é", "Max Tokens": 1.0, "topic": 1}] * 2)
    assert job(tmp_path / "out") == 0
    digest = hashlib.blake2b(b'{"max_tokens": 1, "prompt": "\\u00e9"}', digest_size=8).digest()
    key = int.from_bytes(digest, "little")
    assert [int(row["row_key"], 16) for row in results(tmp_path / "out")] == [key, key + 1]


@pytest.mark.parametrize("store", ["", "memory://"])
def test_only_all_the_shards_of_one_job_merge(job, ran, tmp_path, capsys, store):
    def merge(*shards):
        status = main(["merge", *shards, "--input", str(job.input), "--output", out])
        return status, capsys.readouterr().err

    folder, out = f"{store}{tmp_path}/shards", f"{store}{tmp_path}/all.jsonl"
    write(job.input, FEW[:4])
    assert job(f"{folder}/0", "--shard", "0/2") == 0
    assert "Shard 1/2 is missing" in merge(folder)[1]
    assert job(f"{folder}/1", "--shard", "1/2", "--raw") == 0
    assert "with another raw" in merge(folder)[1]
    assert job(f"{folder}/1", "--shard", "1/2", "--overwrite") == 0
    write(job.input, [*FEW[:3], FEW[4]])
    assert "no answer to 1 of the 4 rows" in merge(folder)[1]
    write(job.input, FEW[:4])
    assert merge(f"{folder}/*")[0] == 0
    assert answers(out) == texts(f"{folder}/0", f"{folder}/1")
    assert "--overwrite" in merge(folder)[1]
    write(job.input, FEW[:5])
    ran.clear()
    assert (job(out), ran) == (0, [5])
