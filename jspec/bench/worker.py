"""An object in a process of its own, so that its peak memory is its own too."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self

import jax
import psutil

from jspec.utils.errors import JspecError

_held: Any = None  # In a worker's process, its object.


class Worker:
    def __init__(self, cache: str | None = None) -> None:
        """`cache` is a folder for compiled programs, in place of the user's."""
        self._pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(_begin, cache)  # This also starts it.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def kill(self) -> None:
        """Whatever it is doing, and any process that it has started."""
        with contextlib.suppress(BrokenProcessPool, psutil.NoSuchProcess):
            process = psutil.Process(self._pid.result())
            if process.ppid() == os.getpid():
                for each in [process, *process.children(recursive=True)]:
                    each.kill()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Its background compiling then takes no time from another worker."""
        process = psutil.Process(self._pid.result())
        process.suspend()
        try:
            yield
        finally:
            process.resume()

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


def _begin(cache: str | None) -> int:
    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
    return os.getpid()


def _create(make: Callable[[], Any]) -> None:
    global _held
    _held = make()


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_held, method)(*arguments)
