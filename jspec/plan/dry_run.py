"""Checks a set-up, on this machine or for hardware that is not here."""

import math
import os
from typing import Any

from jspec.api.config import EngineConfig
from jspec.plan.catalogue import read_hardware
from jspec.plan.hardware import Hardware
from jspec.plan.plan import make_plan
from jspec.plan.summary import PlanSummary, summarise


def dry_run(
    model: str | os.PathLike[str], *, hardware: str | None = None, **options: Any
) -> PlanSummary:
    """What `LLM(model, **options)` would run, or the `SetupError` it would raise. Loads nothing.

    `hardware`, such as "16xH100", is planned for from configs alone and with every device in use,
    unless `load_format` or `tensor_parallel_size` says otherwise.
    """
    keywords = {"model": model, **options}
    if hardware is None:
        return summarise(make_plan(EngineConfig.from_keywords(keywords)))
    others = [options.get(f"{kind}_parallel_size", 1) for kind in ("pipeline", "data")]
    shared = math.prod(size for size in others if isinstance(size, int) and size > 0)
    ways = max(read_hardware(hardware)[0] // shared, 1)
    config = EngineConfig.from_keywords(
        {"load_format": "dummy", "tensor_parallel_size": ways} | keywords
    )
    return summarise(make_plan(config, Hardware.named(hardware, config.gpu_memory_utilization)))
