"""How much of a GPU is ours, with a stand-in for one of 1000 bytes."""

import os
from types import SimpleNamespace

import pytest

from jspec.plan import hardware

SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.fixture
def find(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "MEM_FR" not in k})

    def find(utilization, *, started, in_use=0):
        def stats():
            limit = round(1000 * float(os.environ.get(SHARE, 0.75)))
            return {"bytes_limit": limit, "bytes_in_use": in_use}

        device = SimpleNamespace(platform="gpu", memory_stats=stats)
        monkeypatch.setattr(hardware.jax, "local_devices", lambda: [device])
        monkeypatch.setattr(hardware, "backends_are_initialized", lambda: started)
        return hardware.Hardware.find(utilization).budget

    return find


def test_the_first_llm_sets_the_limit_and_later_ones_stay_inside_it(find, caplog):
    assert find(0.9, started=False) == 900
    assert find(0.5, started=True) == 500
    assert find(0.5, started=True, in_use=800) == 100
    assert not caplog.records


def test_a_limit_that_jax_has_fixed_is_used_and_reported(find, caplog):
    assert find(0.9, started=True) == 750
    assert "already limited to 75%" in caplog.text
