"""An object in a process of its own, so that its peak memory is its own too."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self

from jspec.utils.errors import JspecError

_held: Any = None  # In a worker's process, its object.


class Worker:
    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def create(self, make: Callable[[], Any]) -> None:
        self.evaluate(_create, make)

    def call(self, method: str, *arguments: Any) -> Any:
        return self.evaluate(_call, method, *arguments)

    def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise JspecError(
                "A benchmark process died, most likely out of memory: each contender holds its own "
                "weights. Choose fewer with --contenders, or a smaller model."
            ) from error


def _create(make: Callable[[], Any]) -> None:
    global _held
    _held = make()


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_held, method)(*arguments)
