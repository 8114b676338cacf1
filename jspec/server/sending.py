"""Sends responses so that a large one, or a slow reader, holds up nobody else."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

STALLED_SECONDS = 60
_SLICE = 64


def encode(value: Any) -> str:
    """`json.dumps`, which holds the GIL throughout, a slice at a time."""
    return "".join(_pieces(value))


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for index, (key, part) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(key)}: "
            if key == "choices" and part:
                yield f"[{', '.join(map(encode, part))}]"
            else:
                yield from _pieces(part)
        yield "}"
    elif isinstance(value, list) and len(value) > _SLICE:
        slices = (value[at : at + _SLICE] for at in range(0, len(value), _SLICE))
        yield f"[{', '.join(json.dumps(part)[1:-1] for part in slices)}]"
    else:
        yield json.dumps(value)


class EventStream(StreamingResponse):
    """It gives up on a client that has stopped reading. `ended` is called however it ends."""

    def __init__(self, events: AsyncIterator[str], ended: Callable[[], object]) -> None:
        super().__init__(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        self._ended = ended

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._ended()

    async def stream_response(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALLED_SECONDS):
                await send(message)

        with contextlib.suppress(TimeoutError):
            await super().stream_response(send_in_time)
