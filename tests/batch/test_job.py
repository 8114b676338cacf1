"""Whole jobs, through the command."""

import errno
import fcntl
import io
import json
import os
import shutil
import signal
from pathlib import Path

import fsspec
import pytest
from openai.types.chat import ChatCompletion

from jspec import SamplingParams, SetupError
from jspec.__main__ import main
from jspec.batch import output as outputs
from jspec.batch.job import BatchJob

ROWS = [{"id": f"r{n}", "prompt": f"abc {n % 9}", "max_tokens": 4 + n % 9} for n in range(30)]


def write(path, rows):
    path.write_text(
        "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)
    )


def results(name):
    with fsspec.open(str(name)) as file:
        return [json.loads(line) for line in file]


def texts(*names):
    return sorted((row["id"], row["text"]) for name in names for row in results(name))


@pytest.fixture
def job(speculative, tmp_path, monkeypatch):
    """`job(output, *flags)` runs the rows of `job.input`, on an engine that is loaded already."""
    monkeypatch.setattr("jspec.cli.batch.LLM", lambda **_: run.loads.append(1) or speculative)
    monkeypatch.setattr(speculative, "close", lambda: speculative._engine.cancel(open_sequences()))

    def open_sequences():
        [scheduler] = speculative._engine.schedulers
        return [*scheduler.running, *scheduler.waiting]

    def run(output, *flags):
        files = "--input", str(run.input), "--output", str(output)
        return main(["generate", "--model", "tiny", *files, *flags])

    run.input, run.loads = tmp_path / "in.jsonl", []
    write(run.input, ROWS)
    return run


def test_rows_get_the_engines_answers_or_an_error_with_their_line(job, plain, tmp_path, caplog):
    messages = [{"role": "user", "content": "abc"}]
    good = [{"prompt": "abc", "topic": 1}, {"messages": messages, "n": 2, "logprobs": 1}]
    bad = [
        "{",
        {"prompt": "x" * 200},
        {"prompt": "a", "top_p": 7},
        {"id": 1, "prompt": "a"},
        {"id": "e"},
    ]
    write(job.input, [good[0], "", *bad, good[1]])
    assert job(tmp_path / "new" / "out.jsonl", "--temperature", "0", "--max-tokens", "9") == 3
    first, *errors, last = sorted(results(tmp_path / "new" / "out.jsonl"), key=lambda r: r["row"])
    [expected] = plain.chat(messages, SamplingParams(temperature=0, max_tokens=9), use_tqdm=False)
    assert first["text"] == last["samples"][1]["text"] == expected.outputs[0].text
    assert (first["id"], first["completion_tokens"], first["finish_reason"]) == (1, 9, "length")
    assert first["prompt_tokens"] == len(expected.prompt_token_ids)
    assert first["speculation"]["drafted"] > 0 and len(last["logprobs"]) == 9
    causes = (
        "not valid JSON",
        "max_model_len",
        "top_p is 7",
        "earlier row has this id",
        "exactly one of",
    )
    for line, error, cause in zip(range(3, 8), errors, causes, strict=True):
        assert error["line"] == line and cause in error["error"]
    assert "'topic' is ignored" in caplog.text


def test_openai_batch_files_are_answered_in_kind(job, plain, tmp_path):
    body = {
        "model": "any",
        "messages": [{"role": "user", "content": "a"}],
        "temperature": 0,
        "max_tokens": 5,
    }
    call = {"method": "POST", "url": "/v1/chat/completions", "body": body}
    write(
        job.input, [call | {"custom_id": "a"}, call | {"custom_id": "b", "url": "/v1/embeddings"}]
    )
    assert job(tmp_path / "out") == job(tmp_path / "out") == 3
    good, bad = sorted(results(tmp_path / "out"), key=lambda row: row["custom_id"])
    [expected] = plain.chat(body["messages"], SamplingParams(temperature=0, max_tokens=5))
    answer = ChatCompletion.model_validate(good["response"]["body"])
    assert answer.choices[0].message.content == expected.outputs[0].text
    assert (bad["response"], bad["error"]["line"], len(job.loads)) == (None, 2, 1)


@pytest.mark.parametrize("store", ["", "memory://"])
def test_an_interrupted_job_ends_as_an_uninterrupted_one(job, tmp_path, monkeypatch, store):
    assert job(tmp_path / "whole") == 0
    step, steps, name = BatchJob._step, [], f"{store}{tmp_path}/out[1]"

    def interrupted(self):
        step(self)
        steps.append(len(self._results))
        if sum(steps) >= 8:
            steps.clear()
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(BatchJob, "_step", interrupted)
    statuses = [job(name)]
    while statuses[-1]:
        if not store:
            with open(name, "ab") as file:
                file.write(b'{"id": "cut \xc3')
        statuses.append(job(name))
    assert len(statuses) > 2 and set(statuses[:-1]) == {143}
    system, path = fsspec.url_to_fs(name)
    with system.open(path) as file:
        assert sorted((r["id"], r["text"]) for r in map(json.loads, file)) == texts(
            tmp_path / "whole"
        )
    assert not system.find(f"{path}.parts")
    assert len({text for _, text in texts(tmp_path / "whole")}) > 20  # Each row has its own seed.


def test_shards_add_up_to_the_whole(job, tmp_path):
    assert job(tmp_path / "whole") == 0
    assert [job(tmp_path / str(i), "--shard", f"{i}/4") for i in range(4)] == [0] * 4
    assert texts(*(tmp_path / str(i) for i in range(4))) == texts(tmp_path / "whole")


def test_a_full_disk_stops_the_job_and_leaves_it_resumable(job, tmp_path, monkeypatch, capsys):
    class Filling(io.FileIO):
        def write(self, data):
            room = max(1500 - os.fstat(self.fileno()).st_size, 0)
            if super().write(data[:room]) < len(data):
                raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        opener = lambda path, mode: (Filling if mode == "ab" else open)(path, mode)  # noqa: E731
        patch.setattr(outputs, "open", opener, raising=False)
        assert job(tmp_path / "out") == 2
    assert "No space left on device). Make room" in capsys.readouterr().err
    assert job(tmp_path / "out") == job(tmp_path / "whole") == 0
    assert texts(tmp_path / "out") == texts(tmp_path / "whole")


def test_another_jobs_output_is_neither_mixed_in_nor_lost(job, tmp_path, capsys):
    def refused(name, *flags):
        before = name.read_bytes()
        assert job(name, *flags) == 2 and name.read_bytes() == before
        return capsys.readouterr().err

    out = tmp_path / "out"
    assert job(out) == job(out, "--max-num-seqs", "2", "--spec-method", "ngram") == 0
    assert "seed was None, and is 1" in refused(out, "--seed", "1")
    assert "shard was" in refused(out, "--shard", "0/2")
    assert "is the input" in refused(job.input, "--overwrite")
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another job" in refused(out, "--overwrite")
    (tmp_path / "notes").write_text("mine")
    assert "says what made it" in refused(tmp_path / "notes")
    write(job.input, ROWS[:3])
    assert "another input" in refused(out)
    assert len(job.loads) == 1
    assert job(out, "--overwrite") == 0 and len(results(out)) == 3


def test_a_store_is_not_shared_with_a_job_that_starts_later(tmp_path):
    first, second = (outputs.open_output(f"memory://{tmp_path}/out") for _ in "ab")
    for output, digest in (first, "a"), (second, "b"):
        assert not list(output.resume({"input_sha256": digest}, overwrite=False))
    second.confirm_context(50)
    with pytest.raises(SetupError, match="Set --max-model-len 50"):
        second.confirm_context(40)
    first.write([{"row": 1}])
    with pytest.raises(SetupError, match="another input"):
        first.save(complete=False)


def test_an_unreadable_row_takes_no_other_rows_id(job, tmp_path):
    write(job.input, [{"id": 0, "prompt": "a"}, "{", {"id": 2, "prompt": "a"}])
    assert job(tmp_path / "out", "--max-tokens", "2") == 3
    failed = {row["id"]: "error" in row for row in results(tmp_path / "out")}
    assert failed == {0: False, None: True, 2: False}


def test_output_of_format_version_1_resumes(job, tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    before = results(tmp_path / "out.jsonl")
    assert job(tmp_path / "out.jsonl", "--max-tokens", "3") == 0
    *kept, new = results(tmp_path / "out.jsonl")
    assert (kept, new["id"]) == (before, "b")
