"""What of an engine is asleep, in vLLM's terms."""

import threading
from collections.abc import Iterable

from jspec.utils.errors import JspecError, RequestError

WEIGHTS, CACHE, SCHEDULING = TAGS = "weights", "kv_cache", "scheduling"
_MODES = "abort", "wait", "keep"
_PATIENCE = 0.05  # Seconds. A caller that waits has cancellations to look out for.


def check_sleep(level: int, mode: str) -> None:
    if level not in (0, 1, 2):
        raise RequestError(f"level is {level!r:.80}, but must be 0, 1 or 2.")
    if mode not in _MODES:
        raise RequestError(f"mode is {mode!r:.80}, but must be one of: {', '.join(_MODES)}.")


def check_tags(tags: str | Iterable[str] | None) -> list[str]:
    listed = list(TAGS if tags is None else [tags] if isinstance(tags, str) else tags)
    if unknown := [tag for tag in listed if tag not in TAGS]:
        raise RequestError(f"There is no tag {unknown[0]!r:.80}. Use: {', '.join(TAGS)}.")
    return listed


class Sleep:
    def __init__(self) -> None:
        self.tags: set[str] = set()
        self._sleeper: threading.Thread | None = None
        self._woken = threading.Event()

    def begin(self, *tags: str) -> None:
        self.tags |= {SCHEDULING, *tags}
        self._sleeper = threading.current_thread()
        self._woken.clear()

    def end(self, tags: Iterable[str]) -> None:
        """Scheduling resumes once the memory is back, and no sooner."""
        if not (left := self.tags - {SCHEDULING, *tags}):
            self._woken.set()
        self.tags = left and left | {SCHEDULING}

    def wait(self) -> None:
        """For a moment. The thread that began the sleep would wait for itself, and is refused."""
        if threading.current_thread() is self._sleeper:
            raise JspecError("This LLM is asleep. Call wake_up first.")
        self._woken.wait(_PATIENCE)
