"""The published layouts of drafters that read their target's states, brought to one description.

A layout is a file here with `claims(config)` and `describe(settings, shapes, target_layers)`.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from jspec.convert.checkpoint import open_checkpoint
from jspec.convert.drafters import flat, speculators
from jspec.convert.drafters.description import DrafterConfig, DrafterFormat, Shapes
from jspec.convert.errors import CheckpointError
from jspec.convert.repository import Repository

__all__ = ["DrafterFormat", "is_drafter", "named_target", "read_drafter"]


def is_drafter(config: Mapping[str, Any]) -> bool:
    """Whether a config.json says so by itself. EAGLE's does not."""
    return _layout(config) is not flat or flat.claims(config)


def named_target(config: Mapping[str, Any]) -> str | None:
    """The target that a drafter's config.json says it was made for."""
    flat_name = config.get("base_model_name_or_path") or config.get("target_model_name_or_path")
    name = speculators.verifier(config) or flat_name
    return name if is_drafter(config) and isinstance(name, str) else None


def read_drafter(
    repository: Repository, load_format: str, target_layers: int, method: str | None = None
) -> DrafterFormat | None:
    """None for an ordinary model. `method` settles only what nothing in the checkpoint does."""
    config = repository.read_json("config.json") or {}
    if not (is_drafter(config) or method or config.get("num_hidden_layers") == 1):
        return None
    shapes: Shapes = {}
    if load_format != "dummy":
        tensors = open_checkpoint(repository, load_format).tensors
        shapes = {name.removeprefix("model."): tensor.shape for name, tensor in tensors.items()}
    if repository.has("mask_embedding.pt") or "mask_embedding.pt" in repository.absent:
        raise CheckpointError(
            f"{repository.name} has a mask_embedding.pt, which is not supported. Use another."
        )
    settings = DrafterConfig(repository.name, config)
    if (layout := _layout(config)) is not flat:
        return settings.finish(layout.describe(settings, shapes, target_layers))
    described = flat.describe(settings, shapes, target_layers, method)
    return described and settings.finish(described)


def _layout(config: Mapping[str, Any]) -> ModuleType:
    """The two that hold many methods come last. `flat` can also tell one by its tensors alone."""
    names = (f"{__name__}.{file.name}" for file in pkgutil.iter_modules(__path__))
    files = [file for file in map(importlib.import_module, names) if hasattr(file, "claims")]
    particular = [file for file in files if file not in (speculators, flat)]
    return next((file for file in (*particular, speculators) if file.claims(config)), flat)
