import contextlib
import json

import pytest

from jspec.__main__ import main


class InlineWorker:
    """Holds its contender in this process, where tests share compiled programs."""

    paused = contextlib.nullcontext

    def __init__(self, cache=None):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        getattr(getattr(self, "held", None), "close", bool)()

    def create(self, make):
        self.held = make()

    def call(self, method, *arguments):
        return getattr(self.held, method)(*arguments)

    def evaluate(self, function, *arguments):
        return function(*arguments)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """`bench(flags)` runs the command with no new processes, and returns its JSON file."""
    for module in "runner", "command", "fresh.setup", "fresh.cold":
        monkeypatch.setattr(f"jspec.bench.{module}.Worker", InlineWorker)
    monkeypatch.setattr("jspec.bench.command.measure_read_bandwidth", lambda: 1e9)

    def run(flags, *more):
        assert main(["bench", *flags.split(), *more, "--json", str(tmp_path / "out.json")]) == 0
        return json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.fixture(scope="session")
def roomy(checkpoint):
    """A target with room for the benchmark's prompts, and a drafter for it."""
    return [checkpoint(max_position_embeddings=1024, **noise) for noise in ({}, {"noise": 0.15})]
