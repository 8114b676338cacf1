import shlex

import pytest

from jspec.__main__ import main


@pytest.fixture
def refusal(capsys, monkeypatch):
    """`refusal(line)` is what `jspec serve` says as it refuses that, having read no weight."""

    def run(line):
        with monkeypatch.context() as patch:
            patch.setattr(
                "jspec.convert.safetensors._map", lambda *_: pytest.fail("Read a weight.")
            )
            assert main(["serve", *shlex.split(line), "--port", "0"]) == 2
        return capsys.readouterr().err

    return run
