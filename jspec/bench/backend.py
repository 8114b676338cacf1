"""What an engine under test is given, and what it gives back. All decoding is greedy."""

import abc
import re
import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jspec.utils.errors import JspecError


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int
    prediction: list[int] | None = None
    ignore_eos: bool = False

    @property
    def brief(self) -> "Request":
        """The same kind of request, cheap enough to warm up with."""
        return self._replace(prompt=self.prompt[:4], max_tokens=min(self.max_tokens, 4))


class Job(NamedTuple):
    """Requests that are submitted together."""

    requests: list[Request]
    streamed: bool = False


class Mark(NamedTuple):
    """Totals since a job began."""

    seconds: float
    tokens: int
    rounds: int
    """Passes of the target. The requests of a batch share them."""
    bytes_read: int
    """Of weights: each model's size, times its passes."""


@dataclass(frozen=True)
class Run:
    """One job's output. Decoding is everything after the first tokens arrive."""

    outputs: list[list[int]]
    first: Mark
    last: Mark
    request_rounds: int
    """The rounds that each request took part in, added up."""
    compile_seconds: float = 0.0
    """Spent during the job, and left out of its marks."""


class Withdrawn(JspecError):
    """An optional peer cannot go on. The others do."""


class Contender(abc.ABC):
    def warm_up(self, jobs: list[Job]) -> None:
        """Get ready for `jobs`, without doing their work."""
        self.run(Job([jobs[0].requests[0].brief]))

    @abc.abstractmethod
    def run(self, job: Job) -> Run: ...

    @abc.abstractmethod
    def memory(self) -> dict[str, int]:
        """Bytes of `weights`, of preallocated `cache`, and in use at the `peak` so far."""

    def notes(self) -> list[str]:
        """What a reader of its figures has to know."""
        return []


def peak_resident() -> int:
    """On Linux, `getrusage` would count the peak of the process that started this one."""
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
