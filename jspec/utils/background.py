"""Threads that a finished process does not wait for, as it does for a `ThreadPoolExecutor`'s."""

import atexit
import contextlib
import ctypes
import platform
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_SHORT_TURN = 1e-4  # Seconds.

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_working: set[threading.Thread] = set()
_exiting = threading.Event()


class Background:
    """Runs jobs in order, in at most so many threads, which end when there is nothing to do."""

    def __init__(self, threads: int, name: str) -> None:
        self._spare, self._name = threads, name
        self._lock, self._jobs = threading.Lock(), deque[tuple[Future[Any], Callable[[], Any]]]()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        with self._lock:
            self._jobs.append((future := Future[T](), job))
            if self._spare and not _exiting.is_set():
                self._spare -= 1
                _working.add(thread := threading.Thread(None, self._work, self._name, daemon=True))
                thread.start()
        return future

    def cancel(self) -> None:
        """The jobs that have not begun."""
        with self._lock:
            waiting = [future for future, _ in self._jobs]
        for future in waiting:
            future.cancel()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs or _exiting.is_set():
                    self._spare += 1
                    _working.remove(threading.current_thread())
                    return
                future, job = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)


@contextlib.contextmanager
def giving_way() -> Iterator[None]:
    """For long work in Python. Each time that another thread returns from JAX it has to wait for
    its turn, which usually takes 5 ms, and it returns hundreds of times in a round."""
    if (usual := sys.getswitchinterval()) <= _SHORT_TURN:
        yield
        return
    sys.setswitchinterval(_SHORT_TURN)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def release_memory() -> None:
    """Give what has been freed back to the system. A compiler leaves hundreds of megabytes."""
    if _glibc:
        _glibc.malloc_trim(0)


@atexit.register
def _abandon() -> None:
    """Let Python exit as usual, with its status, around threads that are in the midst of XLA.

    One that returns to Python meanwhile is unwound, to which C++ responds by aborting: it pauses
    instead. The process then ends before C++ destroys the globals that the others still use.
    """
    _exiting.set()
    if _working and _glibc:
        ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE(_glibc.pause)  # std::set_terminate
        _glibc.on_exit(_glibc._exit, None)
    else:
        for thread in list(_working):
            thread.join()
