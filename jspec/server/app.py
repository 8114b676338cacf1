"""The routes. Every refusal has OpenAI's shape."""

import asyncio
import functools
import json
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jspec.api.absent import METHODS
from jspec.api.outputs import RequestOutput
from jspec.engine import request as engine_request
from jspec.engine.engine import Engine
from jspec.engine.metrics import Metrics
from jspec.loader.adapters import Adapter
from jspec.protocol.dialect import Dialect
from jspec.protocol.requests import CHAT, COMPLETIONS, Call, read_call
from jspec.protocol.responses import Json, Reply, error_body
from jspec.protocol.tokens import DETOKENIZE, MAX_TEXT_BYTES, TOKENIZE, detokenize, tokenize
from jspec.server.access import Access
from jspec.server.control import adapter_routes, control_routes
from jspec.server.driver import Driver
from jspec.server.sending import EventStream, encode
from jspec.text.prompts import PromptReader
from jspec.utils.errors import JspecError, RequestError, SetupError
from jspec.utils.version import __version__

MAX_BODY_BYTES = 16 * 2**20
_MAX_CONTROL_BYTES = 2**16
_BODY_SECONDS = 60
_MOST_UNSENT = 64  # Outputs of one stream.
_POOLING = "/classify /pooling /rerank /score /v1/embeddings /v1/rerank /v1/score".split()
Outputs = asyncio.Queue[RequestOutput | JspecError]


class Service:
    def __init__(
        self,
        engine: Engine,
        names: Sequence[str],
        dialect: Dialect,
        api_keys: Sequence[str],
        max_queued: int,
        allowed_hosts: Sequence[str] = (),
        *,
        controlled: bool = False,
    ) -> None:
        """If `controlled`, its clients may pause it, and replace its weights."""
        self._engine, self._controlled = engine, controlled
        self._plan, self._names, self._dialect = engine.plan, names, dialect
        plan, self._started = engine.plan, int(time.time())
        self._access = Access(api_keys, allowed_hosts)
        self._reader, self._adapters = PromptReader.of(plan), dict(plan.adapters)
        self._entropy = plan.config.entropy()
        self._open = 0
        self._most = max_queued + plan.memory.layout.num_slots * plan.config.data_parallel_size
        self._watchers: set[asyncio.Task[None]] = set()
        self._metrics = Metrics(engine, names[0])
        self.driver = Driver(engine, self._metrics)

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, dependencies=[Depends(self._access.check_host)])
        guarded = APIRouter(dependencies=[Depends(self._access.client)])
        for route in CHAT, COMPLETIONS:
            guarded.add_api_route(route, self._complete, methods=["POST"])
        for route in TOKENIZE, DETOKENIZE:
            guarded.add_api_route(route, self._translate, methods=["POST"])
        for route in _POOLING:
            guarded.add_api_route(route, _refuse_pooling, methods=["POST"])
        guarded.add_api_route("/v1/models", self._models)
        if self._controlled:
            guarded.include_router(control_routes(self._engine, _read_json))
            guarded.include_router(
                adapter_routes(self._plan, self._adapters, self._names, _read_json)
            )
        app.include_router(guarded)
        app.add_api_route("/health", self._health)
        app.add_api_route("/version", lambda: _json({"version": __version__}))
        app.add_api_route("/metrics", self._render_metrics)
        for kind in HTTPException, JspecError, ClientDisconnect, Exception:
            app.add_exception_handler(kind, _refusal)
        return app

    async def _health(self) -> Response:
        if self.driver.failure:
            raise HTTPException(503, str(self.driver.failure))
        return Response()

    async def _render_metrics(self) -> Response:
        page, kind = self._metrics.render()
        return Response(page, media_type=kind)

    async def _models(self) -> Response:
        facts = {"object": "model", "created": self._started, "owned_by": "jspec"}
        facts["max_model_len"] = self._plan.memory.max_model_len
        models = [{"id": name, **facts} for name in self._names]
        models += [{"id": name, "parent": self._names[0], **facts} for name in self._adapters]
        return _json({"object": "list", "data": models})

    async def _translate(self, http: Request) -> Response:
        def answer(data: bytes) -> str:
            function = tokenize if http.scope["route"].path == TOKENIZE else detokenize
            return json.dumps(function(self._parse(data)[0], self._plan, self._dialect))

        self._take_place()
        try:
            body = await asyncio.to_thread(answer, await _read_body(http, MAX_TEXT_BYTES))
        finally:
            self._open -= 1
        return Response(body, media_type="application/json")

    def _take_place(self) -> None:
        if self._open >= self._most:
            message = f"{self._open} requests are open. Try again, or raise --max-queued-requests."
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._open += 1

    async def _complete(self, http: Request) -> Response:
        await self._health()
        self._take_place()
        try:
            body, [entropy] = await _read_body(http, MAX_BODY_BYTES), self._entropy.spawn(1)
            route, client = http.scope["route"].path, await self._access.client(http)
            call, requests, model = await asyncio.to_thread(
                self._prepare, route, body, client, entropy
            )
        except BaseException:
            self._open -= 1
            raise

        outputs, loop = Outputs(), asyncio.get_running_loop()
        deliver = functools.partial(_deliver, loop, outputs)
        self.driver.submit(
            requests,
            deliver,
            streamed=call.stream,
            is_behind=lambda: outputs.qsize() >= _MOST_UNSENT,
        )
        watcher = asyncio.create_task(_disconnection(http))
        self._watchers.add(watcher)
        watcher.add_done_callback(functools.partial(self._close, requests))

        reply = Reply(call, model, self._plan.text.tokenizer)
        has_logprobs = (call.params.logprobs, call.params.prompt_logprobs) != (None, None)
        events = _events(reply, outputs, is_large=has_logprobs)
        if call.stream:
            return EventStream(_with_ending(events), watcher.cancel)
        async for _ in events:
            pass
        body = await asyncio.to_thread(lambda: encode(reply.whole()).encode())
        return Response(body, media_type="application/json")

    def _prepare(
        self, route: str, data: bytes, client: str, entropy: np.random.Generator
    ) -> tuple[Call, list[engine_request.Request], str]:
        """On another thread, since tokenising and compiling a grammar can take a while."""
        body, adapter = self._parse(data)
        call = read_call(
            route, body, self._reader, self._dialect, self._plan.text.sampling_defaults
        )
        prompts = [
            prompt._replace(cache_salt=client + prompt.cache_salt, adapter=adapter)
            for prompt in call.prompts
        ]
        requests = engine_request.make_requests(prompts, call.params, self._plan, entropy)
        return call, requests, body["model"] if adapter else self._names[0]

    def _parse(self, data: bytes) -> tuple[Any, Adapter | None]:
        """The body, and the adapter if its model is one."""
        body = _from_json(data)
        model = body.get("model") if isinstance(body, dict) else None
        adapter = self._adapters.get(model) if isinstance(model, str) else None
        if model and not adapter and model not in self._names:
            raise HTTPException(404, f"There is no model {model!r:.80}. Use {self._names[0]}.")
        return body, adapter

    def _close(self, requests: list[engine_request.Request], watcher: asyncio.Task[None]) -> None:
        self._watchers.discard(watcher)
        self._open -= 1
        self.driver.cancel(requests)


async def _disconnection(http: Request) -> None:
    """That is also what follows a finished response."""
    while (await http.receive())["type"] != "http.disconnect":
        pass


async def _refuse_pooling(http: Request) -> Response:
    raise HTTPException(404, f"{http.url.path} is not supported. {METHODS['embed']}")


def _from_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON ({error}). Correct it.") from error


async def _read_json(http: Request) -> Any:
    return _from_json(await _read_body(http, _MAX_CONTROL_BYTES))


async def _read_body(http: Request, most: int) -> bytes:
    # A web page can post other types to a local port without asking.
    if not http.headers.get("content-type", "").lower().startswith("application/json"):
        raise HTTPException(415, "The body must be JSON. Send Content-Type: application/json.")
    too_large = HTTPException(413, f"The body is over {most:,} bytes. Shorten it.")
    if int(http.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):  # It holds a place in the queue.
            async for part in http.stream():
                body += part
                if len(body) > most:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"The body took over {_BODY_SECONDS} s. Send it again.") from None
    return bytes(body)


def _deliver(
    loop: asyncio.AbstractEventLoop, outputs: Outputs, output: RequestOutput | JspecError
) -> None:
    if not loop.is_closed():
        loop.call_soon_threadsafe(outputs.put_nowait, output)


async def _events(reply: Reply, outputs: Outputs, *, is_large: bool) -> AsyncIterator[str]:
    """Large ones are made on another thread."""

    def make(output: RequestOutput) -> list[str]:
        return [f"data: {(encode if is_large else json.dumps)(c)}\n\n" for c in reply.add(output)]

    while not reply.finished:
        output = await outputs.get()
        if isinstance(output, JspecError):
            raise JspecError(str(output))
        if output.error:
            raise JspecError(output.error)
        if any(sample.finish_reason == "abort" for sample in output.outputs):
            raise JspecError("The request was cancelled. Send it again.")
        for event in await asyncio.to_thread(make, output) if is_large else make(output):
            yield event


async def _with_ending(events: AsyncIterator[str]) -> AsyncIterator[str]:
    try:
        async for event in events:
            yield event
    except JspecError as error:
        yield f"data: {json.dumps(error_body(500, str(error)))}\n\n"
    yield "data: [DONE]\n\n"


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json(error_body(error.status_code, error.detail), error.status_code, error.headers)
    status = 400 if isinstance(error, RequestError | SetupError | ClientDisconnect) else 500
    message = str(error) if isinstance(error, JspecError) else "jspec has failed. See its log."
    return _json(error_body(status, message), status)


def _json(body: Json, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")
