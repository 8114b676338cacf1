"""The iterator that `LLM.stream` returns. Displayed in a notebook, it grows in place."""

import contextlib
import time
from collections.abc import Generator
from typing import Any

from jspec.api.outputs import RequestOutput, Results, joined
from jspec.utils.shell import kernel_shell

_REFRESH_SECONDS = 0.1


class Stream(Generator[RequestOutput, None, None]):
    def __init__(self, chunks: Generator[RequestOutput, None, None]) -> None:
        self._chunks = chunks

    def send(self, value: None) -> RequestOutput:
        return self._chunks.send(value)

    def throw(self, *error: Any) -> RequestOutput:
        return self._chunks.throw(*error)

    def close(self) -> None:
        self._chunks.close()

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if kernel_shell() is None:
            raise NotImplementedError  # A terminal, which then prints the usual repr.
        whole: dict[int, RequestOutput] = {}
        shown, last = display(Results(), display_id=True), 0.0

        def refresh() -> None:
            shown.update(Results(whole[index] for index in sorted(whole)))

        with contextlib.closing(self), contextlib.ExitStack() as stack:
            stack.callback(refresh)  # Also after an interrupt.
            for chunk in self:
                index = int(chunk.request_id)
                whole[index] = joined(whole[index], chunk) if index in whole else chunk
                if time.monotonic() - last > _REFRESH_SECONDS:
                    refresh()
                    last = time.monotonic()
