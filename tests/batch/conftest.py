import random

import pytest

from jspec.__main__ import main
from jspec.batch.job import BatchJob
from tests import tiny
from tests.batch.jobs import ROWS, write


@pytest.fixture
def job(speculative, target, tmp_path, monkeypatch):
    """`job(output, *flags)` runs the rows of `job.input`, on an engine that is loaded already."""
    monkeypatch.setattr("jspec.cli.batch.LLM", lambda **_: run.loads.append(1) or speculative)
    monkeypatch.setattr(
        speculative, "close", lambda: tiny.engine(speculative).cancel(open_sequences())
    )

    def open_sequences():
        [scheduler] = tiny.engine(speculative).schedulers
        return [*scheduler.running, *scheduler.waiting]

    def run(output, *flags):
        files = "--input", str(run.input), "--output", str(output)
        return main(["generate", "--model", "tiny", *files, *flags])

    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    monkeypatch.chdir(tiny.copy(target, tmp_path / "tiny").parent)
    run.input, run.loads = tmp_path / "in.jsonl", []
    write(run.input, ROWS)
    return run


@pytest.fixture
def ran(monkeypatch):
    """The numbers of the rows that have gone to the engine."""
    add, numbers = BatchJob._add, []
    monkeypatch.setattr(
        BatchJob, "_add", lambda job, row: numbers.append(row.number) or add(job, row)
    )
    return numbers
