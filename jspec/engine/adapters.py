"""The adapters that `LoRARequest`s name, read once and kept on the host."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from jspec.api.inputs import LoRARequest
from jspec.loader.adapters import Adapter, load_adapter
from jspec.plan import Plan
from jspec.text.prompts import Prompt
from jspec.utils.errors import RequestError, SetupError

Reader = Callable[[], Prompt]


def open_adapter(path: str, plan: Plan) -> Adapter:
    """Raises `RequestError`."""
    if not plan.config.enable_lora:
        raise RequestError("This engine has no room for adapters. Start it with enable_lora.")
    try:
        return load_adapter(path, plan.config, plan.weights, plan.place.dtype)
    except SetupError as error:
        raise RequestError(str(error)) from error


class AdapterCache:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._most = plan, plan.config.max_cpu_loras or plan.config.max_loras
        self._kept: dict[tuple[int, str], Adapter] = {}  # The longest unused first.

    def attach(self, readers: Sequence[Reader], requests: Any) -> list[Reader]:
        """Readers whose prompts have the adapters of one `lora_request`, or of one each."""
        each = requests if isinstance(requests, list | tuple) else [requests] * len(readers)
        if len(each) != len(readers) or not all(isinstance(r, LoRARequest | None) for r in each):
            raise RequestError(
                f"lora_request must be a LoRARequest, or a list with one or None for each of the "
                f"{len(readers)} prompts."
            )
        get = functools.cache(self._get)

        def adapted(read: Reader, request: LoRARequest) -> Prompt:
            return read()._replace(adapter=get(request))

        pairs = zip(readers, each, strict=True)
        return [functools.partial(adapted, read, own) if own else read for read, own in pairs]

    def _get(self, request: LoRARequest) -> Adapter:
        key = request.lora_int_id, os.fspath(request.lora_path)
        if (adapter := self._kept.pop(key, None)) is None or request.load_inplace:
            adapter = open_adapter(key[1], self._plan)
        self._kept = dict([*self._kept.items(), (key, adapter)][-self._most :])
        return adapter
