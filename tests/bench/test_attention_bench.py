import re

import pytest

from jspec.bench import attention
from jspec.plan.catalogue import read_hardware


def test_it_reports_each_kernels_share_and_the_fastest(monkeypatch, capsys):
    seconds = iter([4e-5, 2e-5])  # For two calls, each reading 2 x 25 tokens of 4,096 bytes.
    both = {"reference": "reference", "pallas": "interpret"}
    monkeypatch.setattr(attention, "available_kernels", lambda _: both)
    monkeypatch.setattr(attention, "measure_read_bandwidth", lambda: 40.96e9)
    monkeypatch.setattr(attention.timeit, "repeat", lambda *_, **__: [next(seconds)])
    attention.main(["--rows", "2", "--tokens", "25", "--width", "3"])
    printed = capsys.readouterr().out
    assert re.findall(r"(\w+) .* (\d+)% of", printed) == [("reference", "25"), ("pallas", "50")]
    assert 'kernels="pallas"' in printed


def test_it_refuses_more_queries_than_tokens(capsys):
    with pytest.raises(SystemExit):
        attention.main(["--tokens", "2", "--width", "3"])
    assert "at least --width" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "kernels"), [("T4", []), ("H100", ["pallas", "mosaic_gpu"]), ("v5e", ["tpu"])]
)
def test_it_times_what_the_device_can_run(name, kernels):
    available = attention.available_kernels(read_hardware(name)[1])
    assert list(available.values()) == ["reference", *kernels]
