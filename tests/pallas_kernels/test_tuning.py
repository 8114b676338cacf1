import json
from dataclasses import dataclass

import fsspec
import jax
import jax.numpy as jnp
import pytest

from jspec.pallas_kernels.tuning import XLA, Choices, Problem, choosing, size_class
from jspec.pallas_kernels.tuning.search import PROVEN_KINDS, QuickSearch, Result
from jspec.pallas_kernels.tuning.store import Findings, Store


class Clock:
    """It moves only when a candidate runs, by as many seconds as that candidate's number."""

    now = 0.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += float(seconds)


CLOCK = Clock()


@dataclass(frozen=True)
class Double(Problem):
    offered: tuple
    size: int = 4

    def candidates(self):
        return self.offered

    def example(self, key):
        return (jnp.arange(self.size, dtype=jnp.float32),)

    def run(self, candidate, x):
        if candidate == "raises":
            raise NotImplementedError("It will not lower.\nAnd here is the whole program.")
        if candidate == "hungry":
            return jnp.sort(jnp.tile(2 * x, 2**16))[:: 2**16]
        if isinstance(candidate, int | float):
            jax.debug.callback(CLOCK.advance, candidate)
        return {"wrong": 2.01 * x, "nan": (2 * x).at[1].set(jnp.nan)}.get(candidate, 2 * x)

    def kind(self, candidate):
        return "mosaic_gpu" if candidate == "unproven" else super().kind(candidate)


def search(*offered, seconds=1000, size=4, kinds=PROVEN_KINDS):
    quick = QuickSearch(jax.devices("cpu")[0], 2**19, kinds, CLOCK() + seconds, CLOCK)
    return quick.run(Double("pallas", offered, size))


def test_choices_key_every_trace_and_see_every_problem():
    problem = Double("pallas", (2, 3))
    inner = jax.jit(lambda x: x * problem.choose())
    outer = jax.jit(lambda x: inner(x))
    assert outer(1) == 2
    for winner, expected in [("3", 3), ("no longer offered", 2), ("3", 3)]:
        with choosing(choices := Choices({"Double kernels=pallas offered=(2, 3) size=4": winner})):
            assert outer(1) == expected
        assert list(choices.asked) == [problem]
    assert outer(1) == 2


def test_size_classes():
    assert [size_class(n) for n in (1, 2, 4, 5, 16, 17, 10**6)] == [1, 4, 4, 16, 16, 64, 4096]


def test_the_fastest_wins_unless_the_default_is_about_as_fast():
    result = search(3, 1, 2)
    assert (result.winner, result.seconds) == ("1", {"3": 3, "1": 1, "2": 2})
    assert Result({"default": 1.01, "other": 1}).winner == "default"


def test_candidates_that_are_wrong_or_fail_are_dropped():
    result = search("wrong", "nan", "raises", 1)
    assert (result.winner, result.kinds) == ("1", ["triton"])
    assert result.dropped == {
        "'wrong'": "Its error is 50 times what rounding would explain.",
        "'nan'": "Its error is inf times what rounding would explain.",
        "'raises'": "It will not lower.",
    }


def test_it_keeps_within_its_memory():
    assert "MiB" in search(1, "hungry").dropped["'hungry'"]
    assert search(1, 2, size=2**18) is None


def test_it_stops_at_the_deadline():
    began = CLOCK()
    assert list(search(2, 1, 3, seconds=12).seconds) == ["2", "1"]
    assert CLOCK() - began == 15  # Each ran five times.
    assert search(2, 1, seconds=0) is None and CLOCK() - began == 15


def test_it_tries_the_likeliest_of_the_proven_kinds():
    assert search(1, "unproven") is search("unproven", 1, 2) is None
    assert search(1, "unproven", kinds={"triton", "mosaic_gpu"}).winner == "'unproven'"
    assert list(search(1, "unproven", 2, 3, 4, 5, XLA).seconds) == ["1", "2", "3", "4", "XLA"]


@pytest.fixture(params=["file", "memory"])
def store(request, tmp_path):
    return Store(f"{request.param}://{tmp_path}/cache", "NVIDIA H100 80GB/HBM3")


def test_a_store_adds_to_what_it_holds_for_that_device_and_jax(store, tmp_path, monkeypatch):
    first, second = Result({"a": 2, "b": 1}, {"c": "wrong"}, ["tpu"]), Result({"a": 1})
    assert store.read() == Findings()
    store.add(Findings({"one": second, "two": second}, ["x"]))
    store.add(Findings({"one": first}, ["y"]))
    assert store.read() == Findings({"one": first, "two": second}, ["x", "y"])
    assert (store.read().winners, store.read().kinds) == ({"one": "b", "two": "a"}, {"tpu"})
    system, path = fsspec.url_to_fs(store.url)
    assert system.find(f"{tmp_path}/cache") == [path]
    folder = store.url.rsplit("/", 2)[0]
    assert Store(folder, "NVIDIA L4").read() == Findings()
    monkeypatch.setattr(jax, "__version__", "0.0.1")
    assert Store(folder, "NVIDIA H100 80GB/HBM3").read() == Findings()


def stored(**changes):
    return json.dumps({"version": 1, "results": {}, "setups": [], **changes}).encode()


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\x00",
        b"[]",
        stored()[:-5],
        stored(version=2),
        stored(setups=None),
        stored(results={"one": {"seconds": {"a": "fast"}, "dropped": {}, "kinds": []}}),
    ],
)
def test_a_damaged_store_says_so_and_is_replaced(store, damage):
    with fsspec.open(store.url, "wb") as file:
        file.write(damage)
    with pytest.raises(ValueError):  # noqa: PT011
        store.read()
    store.add(Findings(setups=["x"]))
    assert store.read() == Findings(setups=["x"])
