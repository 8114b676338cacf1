"""New weights for a running engine: in one call, or in parts between a start and a finish."""

import os
from collections.abc import Mapping
from typing import Any

from jspec.convert import Stored, named_tensors, open_checkpoint
from jspec.engine.engine import Engine
from jspec.loader.update import Change, plan_update, replaceable
from jspec.loader.weights import Weights
from jspec.models import StoredModule
from jspec.utils.errors import JspecError, SetupError
from jspec.utils.problems import as_setup_error


class Updates:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._count = engine, 0
        self._parts: dict[str, Stored] | None = None
        self._for_drafter = False

    @property
    def version(self) -> str:
        return self._engine.runner.weights.version

    @version.setter
    def version(self, version: str) -> None:
        self._engine.runner.weights.version = str(version)

    def start(self, *, for_drafter: bool) -> None:
        """An update that was begun and never finished is forgotten."""
        self._planned(for_drafter)
        self._parts, self._for_drafter = {}, for_drafter

    def give(self, weights: Any, version: str | None) -> None:
        """They take effect at once, unless an update has been started."""
        weights = _unwrapped(weights)
        if self._parts is not None and version is not None:
            raise SetupError("An update has been started. Give its version when you finish it.")
        is_folder = isinstance(weights, str | os.PathLike)
        with as_setup_error():
            if is_folder:
                module, _ = self._planned(self._parts is not None and self._for_drafter)
                repository = self._engine.plan.config.open(os.fspath(weights))
                checkpoint = open_checkpoint(repository, wanted=module.owns)
                checkpoint.fetch()
                tensors: Mapping[str, Stored] = checkpoint.tensors
            else:
                tensors = named_tensors(weights, copy=self._parts is not None)
        if self._parts is None:
            self._apply(tensors, version, for_drafter=False, complete=is_folder)
        else:
            self._parts.update(tensors)

    def finish(self, version: str | None) -> None:
        if self._parts is None:
            raise JspecError("No update has been started. Call start_weight_update first.")
        tensors, self._parts = self._parts, None
        self._apply(tensors, version, for_drafter=self._for_drafter, complete=False)

    def _apply(
        self,
        tensors: Mapping[str, Stored],
        version: str | None,
        *,
        for_drafter: bool,
        complete: bool,
    ) -> None:
        module, planned = self._planned(for_drafter)
        engine = self._engine

        def changes() -> list[Change]:
            lost = engine.runner.weights.has_lost(replaceable(module, planned))
            platform = engine.plan.place.platform
            with as_setup_error():
                return plan_update(module, planned, tensors, platform, complete=complete or lost)

        if version is None and not for_drafter:
            version = str(self._count + 1)
        engine.change_weights(changes, None if version is None else str(version))
        self._count += not for_drafter

    def _planned(self, for_drafter: bool) -> tuple[StoredModule, Weights]:
        plan = self._engine.plan
        if not for_drafter:
            return plan.target, plan.weights
        if plan.drafting.module is None or plan.drafting.weights is None:
            raise SetupError("This LLM has no drafter with weights. Use start_weight_update.")
        return plan.drafting.module, plan.drafting.weights


def _unwrapped(request: Any) -> Any:
    """The weights in a request of vLLM's form."""
    match request:
        case {"update_info": info} | object(update_info=info):
            if isinstance(info, Mapping) and info.keys() == {"weights"}:
                return info["weights"]
            raise SetupError(
                'Only the "inproc" transfer is supported, whose update_info has just "weights". '
                "From another process, save them and give their folder."
            )
    return request
