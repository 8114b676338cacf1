"""What these measurements are given, and the process that they run in."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from jspec.bench.worker import Worker
from jspec.plan import Plan


class Setup(NamedTuple):
    plan: Plan
    keywords: dict[str, Any]
    """Of `LLM`: only those that the user gave, so that its own defaults apply."""
    flags: dict[str, Any]


@contextlib.contextmanager
def new_worker() -> Iterator[Worker]:
    with tempfile.TemporaryDirectory(prefix="jspec-bench-") as cache, Worker(cache) as worker:
        yield worker
