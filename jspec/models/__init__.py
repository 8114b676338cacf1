"""One file per architecture, named for the `model_type` in its config.json."""

import importlib
import pkgutil
from typing import Any

from jspec.layers.transformer_layer import run_deferring
from jspec.models._model import Model, Output
from jspec.models._mtp import MTPHead
from jspec.models._pipeline import Pipeline, run_slot
from jspec.models._stored import EXPERT, Source, StoredModule
from jspec.utils.errors import SetupError

__all__ = [
    "EXPERT",
    "LAYER_CALLS",
    "MTPHead",
    "Model",
    "Output",
    "Pipeline",
    "Source",
    "StoredModule",
    "find_architecture",
]

LAYER_CALLS = run_deferring.__name__, run_slot.__name__
"""The jitted functions through which a model runs its layers, as a jaxpr names them."""


def find_architecture(model_type: Any) -> type[Model]:
    """The class that the file `<model_type>.py` offers as `ARCHITECTURE`."""
    known = [file.name for file in pkgutil.iter_modules(__path__) if not file.name.startswith("_")]
    name = str(model_type).removesuffix("_text")  # The language model of a multimodal one.
    if name not in known:
        raise SetupError(
            f"The architecture {model_type!r} (model_type in config.json) is not supported. "
            f"Use a model of one of these types: {', '.join(known)}."
        )
    architecture: type[Model] = importlib.import_module(f"{__name__}.{name}").ARCHITECTURE
    return architecture
