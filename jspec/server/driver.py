"""The thread that steps the engine. Requests reach it through a queue, so none waits for a step."""

import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

from jspec.api.outputs import RequestOutput
from jspec.engine.engine import Engine
from jspec.engine.metrics import Metrics
from jspec.engine.request import Request
from jspec.engine.request_queue import RequestQueue
from jspec.text.grammar import index_vocabulary
from jspec.utils.console import logger
from jspec.utils.errors import JspecError

Deliver = Callable[[RequestOutput | JspecError], None]


class _Order(NamedTuple):
    requests: list[Request]
    streamed: bool
    deliver: Deliver
    is_behind: Callable[[], bool]


class _Cancellation(NamedTuple):
    requests: list[Request]


class Driver:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine, self._metrics, self._queue = engine, metrics, RequestQueue(engine, metrics)
        engine.stepper.expects_arrivals = True
        index_vocabulary(engine.plan)
        self._inbox: queue.SimpleQueue[_Order | _Cancellation | None] = queue.SimpleQueue()
        self._orders: dict[Request, _Order] = {}
        self.failure: JspecError | None = None
        self._thread = threading.Thread(target=self._run, name="jspec-engine", daemon=True)
        self._thread.start()

    def submit(
        self,
        requests: list[Request],
        deliver: Deliver,
        *,
        streamed: bool,
        is_behind: Callable[[], bool] = bool,
    ) -> None:
        """`deliver` gets each request's output: whole or, if streamed, as it comes.

        While its reader is behind, a stream's output stays in its sequences, to come as one piece.
        """
        self._inbox.put(_Order(requests, streamed, deliver, is_behind))

    def cancel(self, requests: list[Request]) -> None:
        self._inbox.put(_Cancellation(requests))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        self._engine.stepper.expects_arrivals = False

    def _run(self) -> None:
        try:
            while self._take_orders():
                self._step()
        except BaseException as error:
            logger.exception("The engine has failed.")
            self.failure = JspecError(
                f"The engine has failed ({type(error).__name__}). See its log, and restart it."
            )
            for order in self._orders.values():
                order.deliver(self.failure)
            while late := self._inbox.get():
                if isinstance(late, _Order):
                    late.deliver(self.failure)

    def _take_orders(self) -> bool:
        """Wait for one if there is nothing to do. False when told to stop."""
        while not (self._queue and self._inbox.empty()):
            if (order := self._inbox.get()) is None:
                return False
            if isinstance(order, _Cancellation):
                self._engine.cancel(s for request in order.requests for s in request.sequences)
                continue
            for request in order.requests:
                self._orders[request] = order
            self._queue.add(order.requests, streamed=order.streamed)
        return True

    def _step(self) -> None:
        reports = []
        for request in self._queue.step():
            order = self._orders[request]
            if request.finished or (order.streamed and not order.is_behind()):
                reports.append((request, request.report(request.sequences)))
        # A client may ask for these as soon as it has its answer.
        self._metrics.refresh()
        for request, report in reports:
            order = self._orders.pop(request) if request.finished else self._orders[request]
            if report is not None:
                order.deliver(report)
