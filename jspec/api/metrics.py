"""What `LLM.get_metrics` gives: the server's figures, in vLLM's classes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    labels: dict[str, str]


@dataclass(frozen=True)
class Counter(Metric):
    value: int


@dataclass(frozen=True)
class Gauge(Metric):
    value: float


@dataclass(frozen=True)
class Vector(Metric):
    """A count for each position of a round's drafts."""

    values: list[int]


@dataclass(frozen=True)
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]
    """How many values were no more than each bound."""
