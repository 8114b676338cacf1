"""The iterator that `LLM.stream` returns. Displayed in a notebook, it grows in place."""

import contextlib
import time
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from jspec.outputs import CompletionOutput, RequestOutput, Results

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


def joined(earlier: RequestOutput, chunk: RequestOutput) -> RequestOutput:
    samples = {output.index: output for output in earlier.outputs}
    for new in chunk.outputs:
        samples[new.index] = _extended(samples[new.index], new) if new.index in samples else new
    outputs = [samples[index] for index in sorted(samples)]
    return replace(chunk, outputs=outputs, error=chunk.error or earlier.error)


def _extended(old: CompletionOutput, new: CompletionOutput) -> CompletionOutput:
    return replace(
        new,
        text=old.text + new.text,
        token_ids=old.token_ids + new.token_ids,
        logprobs=None if old.logprobs is None else old.logprobs + (new.logprobs or []),
        from_drafter=old.from_drafter + new.from_drafter,
        _text_ends=old._text_ends + [len(old.text) + end for end in new._text_ends],
    )
