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
from jspec.batch import output as outputs
from jspec.batch.job import BatchJob
from jspec.batch.layouts import Plain
from tests import tiny
from tests.batch.jobs import ROWS, results, seed_of, texts, write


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
    monkeypatch.setattr(BatchJob, "_step", step)
    assert job(tmp_path / "whole", "--seed", seed_of(name)) == 0
    with system.open(path) as file:
        assert sorted((r["id"], r["text"]) for r in map(json.loads, file)) == texts(
            tmp_path / "whole"
        )
    assert not system.find(f"{path}.parts")
    assert len({text for _, text in texts(tmp_path / "whole")}) > 20  # Each row has its own seed.


def test_shards_with_one_seed_add_up_to_the_whole(job, tmp_path):
    assert job(tmp_path / "whole", "--seed", "0") == 0
    assert [job(tmp_path / str(i), "--shard", f"{i}/4", "--seed", "0") for i in range(4)] == [0] * 4
    assert texts(*(tmp_path / str(i) for i in range(4))) == texts(tmp_path / "whole")


def test_jobs_without_a_seed_give_other_samples(job, tmp_path):
    write(job.input, [{"prompt": "abc", "max_tokens": 8}] * 4)
    assert job(tmp_path / "a") == job(tmp_path / "b") == 0
    assert len({text for _, text in texts(tmp_path / "a", tmp_path / "b")}) > 4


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
    assert (
        job(tmp_path / "out") == job(tmp_path / "whole", "--seed", seed_of(tmp_path / "out")) == 0
    )
    assert texts(tmp_path / "out") == texts(tmp_path / "whole")


def test_another_jobs_output_is_neither_mixed_in_nor_lost(job, tmp_path, capsys):
    def refused(name, *flags):
        before = name.read_bytes()
        assert job(name, *flags) == 2 and name.read_bytes() == before
        return capsys.readouterr().err

    out = tmp_path / "out"
    assert job(out) == job(out, "--max-num-seqs", "2", "--spec-method", "ngram") == 0
    assert f"seed was {seed_of(out)}, and is 1" in refused(out, "--seed", "1")
    assert "shard was" in refused(out, "--shard", "0/2")
    assert "is the input" in refused(job.input, "--overwrite")
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another job" in refused(out, "--overwrite")
    (tmp_path / "notes").write_text("mine")
    assert "says what made it" in refused(tmp_path / "notes")
    write(job.input, ROWS[:3])
    assert "another input: 27 of its rows" in refused(out)
    assert len(job.loads) == 1
    assert job(out, "--overwrite") == 0 and len(results(out)) == 3


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("model.safetensors", "other weights"),
        ("generation_config.json", "other weights or configs"),
        ("chat_template.jinja", "another tokenizer or chat template"),
    ],
)
def test_a_model_is_known_by_its_files_and_not_its_name(
    job, sibling, tmp_path, capsys, file, cause
):
    write(job.input, ROWS[:2])
    out = tmp_path / "out"
    assert job(out) == 0
    out.write_text(half := out.read_text().splitlines(keepends=True)[0])
    shutil.copytree("tiny", "moved")
    Path("tiny", file).write_bytes((sibling / file).read_bytes() + b" " * ("model" not in file))
    assert job(out) == 2 and out.read_text() == half
    assert f"was made with {cause}" in capsys.readouterr().err
    assert job(out, "--model", "moved") == 0 and len(results(out)) == 2


def test_so_is_a_generation_config_unless_the_record_has_only_its_name(job, tmp_path, capsys):
    def run(**settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return job(tmp_path / "out", "--generation-config", str(tmp_path))

    write(job.input, ROWS[:1])
    assert run(top_k=3) == run(top_k=3, transformers_version="6") == 0
    assert run(top_k=4) == run() == 2
    assert "generation_config.json was {'top_k': 3}, and is {'top_k': 4}" in capsys.readouterr().err

    record = json.loads((path := tmp_path / "out.job.json").read_text())
    del record["generation_config.json"]
    path.write_text(json.dumps(record))
    assert (run(top_k=4), run(top_k=3)) == (0, 2)


@pytest.mark.parametrize("store", ["", "memory://"])
def test_nothing_is_overwritten_until_the_job_can_run(job, tmp_path, monkeypatch, store):
    def refuse(**_):
        raise SetupError("It does not fit.")

    write(job.input, ROWS[:2])
    out = f"{store}{tmp_path}/out"
    assert job(out) == 0
    before = results(out), seed_of(out)
    for flags in ["--model", "./tinny"], ["--chat-template", "{% if"]:
        assert job(out, "--overwrite", *flags) == 2
    with monkeypatch.context() as patch:
        patch.setattr("jspec.cli.batch.LLM", refuse)
        assert job(out, "--overwrite") == 2
    assert (results(out), seed_of(out)) == before
    assert job(out, "--overwrite") == 0 and len(results(out)) == 2 and seed_of(out) != before[1]


def test_the_file_that_was_checked_is_the_one_answered(job, speculative, tmp_path, monkeypatch):
    others = [row | {"id": "other"} for row in ROWS]
    write(job.input, ROWS[:3])
    monkeypatch.setattr("jspec.cli.batch.LLM", lambda **_: write(job.input, others) or speculative)
    assert job(tmp_path / "out") == 0
    assert [name for name, _ in texts(tmp_path / "out")] == ["r0", "r1", "r2"]


@pytest.mark.parametrize("name", ["out.xlsx", "out.Arrow", "out.jsonl.gz"])
def test_an_output_named_for_another_format_is_refused(job, tmp_path, capsys, name):
    assert job(tmp_path / name) == 2 and not (tmp_path / name).exists()
    assert "End its name in .jsonl" in capsys.readouterr().err


def test_a_field_of_openais_requests_is_not_passed_over(job, tmp_path, capsys):
    write(job.input, [{"prompt": "a", "response_format": {"type": "json_object"}}])
    assert job(tmp_path / "out") == 2 and not job.loads
    assert "has response_format, which only the body" in capsys.readouterr().err


def test_nor_is_it_in_a_row_that_was_appended(job, tmp_path, capsys):
    write(job.input, ROWS[:1])
    assert job(tmp_path / "out") == 0
    write(job.input, [ROWS[0], {"prompt": "a", "max_completion_tokens": 1}])
    assert job(tmp_path / "out") == 2
    assert "has max_completion_tokens, which only the body" in capsys.readouterr().err


def test_system_input_and_tools_reach_the_prompt(job, tmp_path):
    write(job.input, [{"prompt": "a", "input": "b", "system": "own", "tools": [{"name": "t"}]}])
    assert job(tmp_path / "out", "--max-tokens", "1", "--system", "the flag's") == 0
    prompt = tiny.tokenizer().encode("system:own;user:a\n\nb;t;bot:")
    assert results(tmp_path / "out")[0]["prompt_tokens"] == len(prompt)


@pytest.mark.parametrize("stage", ["read", "_answer", "step"])
def test_no_exception_from_one_row_ends_a_job(job, speculative, tmp_path, monkeypatch, stage):
    """The last row is the one at fault. The engine knows it by its `max_tokens`."""
    write(job.input, ROWS[:5])
    assert job(tmp_path / "whole", "--seed", "1") == 0
    [scheduler] = tiny.engine(speculative).schedulers
    owner = type(tiny.engine(speculative)) if stage == "step" else Plain
    working = getattr(owner, stage)

    def is_last(given):
        return given.id == "r4" if stage == "read" else len(given.outputs[0].token_ids) == 8

    def faulty(self, *given, **options):
        limits = [s.params.max_tokens for s in (*scheduler.running, *scheduler.waiting)]
        if 8 in limits if stage == "step" else is_last(given[0]):
            raise OverflowError("too big")
        return working(self, *given, **options)

    monkeypatch.setattr(owner, stage, faulty)
    assert job(tmp_path / "out", "--seed", "1") == 3
    *good, bad = sorted(results(tmp_path / "out"), key=lambda row: row["row"])
    assert [(row["id"], row["text"]) for row in good] == texts(tmp_path / "whole")[:4]
    assert "OverflowError: too big" in bad["error"]


def test_no_row_is_blamed_for_a_broken_engine(job, speculative, tmp_path, monkeypatch):
    monkeypatch.setattr(type(tiny.engine(speculative)), "step", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job(tmp_path / "out")
    assert not results(tmp_path / "out")


def test_rows_with_huge_numbers(job, tmp_path):
    huge = [{"logit_bias": {"9" * 5000: 1}}, {"stop_token_ids": [10**30]}, {"temperature": 10**400}]
    write(job.input, [ROWS[0], *({"prompt": "a"} | row for row in huge)])
    assert job(tmp_path / "out") == 3
    assert sorted("error" in row for row in results(tmp_path / "out")) == [False, True, True, True]


def test_an_output_that_cannot_be_locked_is_refused(job, tmp_path, monkeypatch, capsys):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert job(tmp_path / "out") == 2
    assert "cannot be locked (No locks available)" in capsys.readouterr().err


def test_a_store_is_not_shared_with_a_job_that_starts_later(tmp_path):
    first, second = (outputs.open_output(f"memory://{tmp_path}/out") for _ in "ab")
    for output, digest in (first, "a"), (second, "b"):
        assert output.open(overwrite=False) is None
        output.begin({"input_sha256": digest})
    first.write([{"row": 1}])
    with pytest.raises(SetupError, match="Another job has taken"):
        first.save()


def test_an_unreadable_row_takes_no_other_rows_id(job, tmp_path):
    write(job.input, [{"id": 0, "prompt": "a"}, "{", {"id": 2, "prompt": "a"}])
    assert job(tmp_path / "out", "--max-tokens", "2") == 3
    failed = {row["id"]: "error" in row for row in results(tmp_path / "out")}
    assert failed == {0: False, None: True, 2: False}


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_output_of_format_version_1_resumes(job, tmp_path, capsys, name):
    """It has no fingerprints, and its seed was 0."""
    stored, out = Path(__file__).with_name("version_1"), tmp_path / name
    shutil.copy(stored / "in.jsonl", job.input)
    shutil.copy(stored / "out.jsonl", out)
    record = (stored / "out.jsonl.job.json").read_text()
    Path(f"{out}.job.json").write_text(record.replace(": 96", ": 50"))
    assert job(out, "--max-tokens", "3") == 2
    assert "Set --max-model-len 50" in capsys.readouterr().err

    Path(f"{out}.job.json").write_text(record)
    assert job(out, "--max-tokens", "3", "--model", str(tmp_path / "tiny")) == 2
    assert job(out, "--max-tokens", "3") == job(out, "--max-tokens", "3") == 0
    assert job(tmp_path / "whole", "--max-tokens", "3", "--seed", "0") == 0
    assert results(out)[0].items() > results(stored / "out.jsonl")[0].items()
    assert texts(out)[1:] == texts(tmp_path / "whole")[1:]
