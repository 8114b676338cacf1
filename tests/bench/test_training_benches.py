"""The commands that time updates, adapters and rollouts, on tiny models."""

import re

import pytest

from jspec.bench import lora, tunix, update
from tests.test_tunix import broadcasting  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def test_updates_are_timed_from_both_libraries(roomy, capsys):
    update.main(str(roomy[0]))
    assert re.fullmatch(r"Asleep .*\nFrom NumPy: .*x\nFrom JAX: .*x\n", capsys.readouterr().out)


def test_adapters_are_timed_at_the_bases_acceptance(roomy, capsys):
    flags = f"--model {roomy[0]} --spec-model {roomy[1]} --max-tokens 12 --turns 1"
    assert lora.main(flags.split()) == 0
    base, mixed = re.findall(r"([\d.]+) tokens per round", capsys.readouterr().out)
    assert float(mixed) == pytest.approx(float(base), abs=0.2) and float(base) > 1


@pytest.mark.usefixtures("broadcasting")
def test_rollouts_are_timed_beside_tunixs(roomy, capsys, monkeypatch):
    llama = pytest.importorskip("tunix.models.llama3.model")
    monkeypatch.setattr(llama, "apply_rope", llama.apply_rope)  # The command replaces it.
    assert tunix.main(f"--model {roomy[0]} --max-tokens 4 --group 2 --turns 1".split()) == 0
    counts = re.findall(r"(Tunix|jspec): (\d+) tokens", capsys.readouterr().out)
    assert [name for name, count in counts if 8 < int(count) <= 16] == ["Tunix", "jspec"]
