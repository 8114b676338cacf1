"""One caller's open requests. Several can be open at once, and share the engine's batches."""

from collections import defaultdict
from collections.abc import Iterable

from jspec.engine.engine import Engine
from jspec.engine.metrics import Metrics
from jspec.engine.request import Request
from jspec.scheduler.sequence import Sequence

Changes = dict[Request, list[Sequence]]


class RequestQueue:
    """It forgets a sequence once it has reported its end."""

    def __init__(self, engine: Engine, metrics: Metrics | None = None) -> None:
        self._engine, self._metrics = engine, metrics
        self._news: dict[Sequence, None] = {}
        self._open: dict[Sequence, tuple[Request, int]] = {}  # With the tokens counted so far.
        self.generated = 0

    def __len__(self) -> int:
        return len(self._open)

    def add(self, requests: Iterable[Request], *, streamed: bool = False) -> None:
        added = {sequence: (request, 0) for request in requests for sequence in request.sequences}
        self._open |= added
        for sequence in added:
            sequence.news, sequence.streamed = self._news, streamed
            if sequence.finished:
                self._news[sequence] = None
        self._engine.add(sequence for sequence in added if not sequence.finished)

    def step(self, *, show_progress: bool = False) -> Changes:
        if not self._news:
            self._engine.step(show_progress=show_progress)
        changed, before = defaultdict(list), self.generated
        for sequence in list(self._news):
            del self._news[sequence]
            if sequence in self._open:
                request, counted = self._open.pop(sequence)
                changed[request].append(sequence)
                self.generated += sequence.generated - counted
                if not sequence.finished:
                    self._open[sequence] = request, sequence.generated
        if self._metrics is not None:
            self._metrics.count_tokens(self.generated - before)
            for request in changed:
                self._metrics.progress(request)
        return changed

    def cancel(self) -> None:
        self._engine.cancel(self._open)
