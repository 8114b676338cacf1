"""The routes with which a trainer pauses the engine and replaces its weights and adapters."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from fastapi import APIRouter, Depends, Request
from starlette.exceptions import HTTPException

from jspec.engine.adapters import open_adapter
from jspec.engine.engine import Engine
from jspec.engine.updates import Updates
from jspec.loader.adapters import Adapter
from jspec.plan import Plan
from jspec.utils.errors import RequestError

ReadJson = Callable[[Request], Awaitable[Any]]
_LEVELS = {"0": 0, "1": 1, "2": 2}


async def refuse_pages(http: Request) -> None:
    """A web page can post to a local port without asking, and then says where it is from."""
    if "origin" in http.headers:
        raise HTTPException(403, f"{http.url.path} is not for web pages. Call it from a program.")


def control_routes(engine: Engine, read_json: ReadJson) -> APIRouter:
    routes, updates = APIRouter(dependencies=[Depends(refuse_pages)]), Updates(engine)

    @routes.post("/sleep")
    def sleep(level: str = "1", mode: str = "abort") -> Any:
        number: Any = _LEVELS.get(level, level)
        engine.sleep(number, mode)
        return {"status": "sleeping", "level": number}

    @routes.post("/wake_up")
    def wake_up(http: Request) -> Any:
        tags = http.query_params.getlist("tags") or None
        return {"status": "awake" if engine.wake_up(tags) else "sleeping", "tags": tags}

    @routes.get("/is_sleeping")
    def is_sleeping() -> Any:
        return {"is_sleeping": engine.is_sleeping}

    @routes.post("/pause")
    def pause(mode: str = "abort") -> Any:
        engine.sleep(0, mode)
        return {"status": "paused"}

    @routes.post("/resume")
    def resume() -> Any:
        return {"status": "resumed" if engine.wake_up("scheduling") else "sleeping"}

    @routes.post("/reset_prefix_cache")
    def reset_prefix_cache() -> Any:
        engine.forget()
        return {"success": True}

    @routes.post("/update_weights")
    async def update_weights(http: Request) -> Any:
        match await read_json(http):
            case {"path": str(path), **rest} if rest.keys() <= {"weight_version"}:
                version: Any = rest.get("weight_version")
                await asyncio.to_thread(updates.give, path, version)
                return {"weight_version": updates.version}
        raise RequestError(
            'Weights are read from files. Send {"path": FOLDER}, and perhaps a "weight_version".'
        )

    @routes.get("/weight_info")
    def weight_info() -> Any:
        return {"weight_version": updates.version}

    return routes


def adapter_routes(
    plan: Plan, adapters: dict[str, Adapter], names: Sequence[str], read_json: ReadJson
) -> APIRouter:
    """They edit `adapters`. Open requests keep the adapter that they began with."""
    routes = APIRouter(dependencies=[Depends(refuse_pages)])

    @routes.post("/v1/load_lora_adapter")
    async def load(http: Request) -> Any:
        match await read_json(http):
            case {"lora_name": str(name), "lora_path": str(path), **rest} if name and path:
                if name in names or (name in adapters and not rest.get("load_inplace")):
                    raise RequestError(
                        f"{name!r:.80} is taken. Use another name or, for an adapter, load_inplace."
                    )
                adapters[name] = await asyncio.to_thread(open_adapter, path, plan)
                return {"status": "loaded"}
        raise RequestError("An adapter needs a lora_name and a lora_path. Send both.")

    @routes.post("/v1/unload_lora_adapter")
    async def unload(http: Request) -> Any:
        match await read_json(http):
            case {"lora_name": str(name)} if adapters.pop(name, None):
                return {"status": "unloaded"}
        raise HTTPException(404, "No adapter has that lora_name. /v1/models lists them.")

    return routes
