"""Runs functions in another process, which may crash or hang without harm to this one."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self, TypeVar

import psutil

from jspec.utils.errors import JspecError

T = TypeVar("T")


class Child:
    """The process starts when it is first needed, and again after it has ended."""

    def __init__(self) -> None:
        self._running: tuple[ProcessPoolExecutor, psutil.Process] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def call(self, function: Callable[..., T], *arguments: Any, seconds: float | None = None) -> T:
        if self._running is None:
            pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
            self._running = pool, psutil.Process(pool.submit(os.getpid).result())
        future = self._running[0].submit(function, *arguments)
        if wait([future], seconds).not_done:
            self.end()
            raise JspecError(f"Its process was stopped after {seconds} s.")
        if isinstance(future.exception(), BrokenProcessPool):
            self.end()
            raise JspecError("Its process crashed.")
        return future.result()

    def end(self) -> None:
        if self._running is not None:
            (pool, process), self._running = self._running, None
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            pool.shutdown()
