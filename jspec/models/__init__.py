"""One file per architecture, named for the `model_type` in its config.json."""

import importlib
import pkgutil
from typing import Any

from jspec.errors import SetupError
from jspec.models._model import Model, Output, Source

__all__ = ["Model", "Output", "Source", "find_architecture"]


def find_architecture(model_type: Any) -> type[Model]:
    """The class that the file `<model_type>.py` offers as `ARCHITECTURE`."""
    known = [file.name for file in pkgutil.iter_modules(__path__) if not file.name.startswith("_")]
    if model_type not in known:
        raise SetupError(
            f"The architecture {model_type!r} (model_type in config.json) is not supported. "
            f"Use a model of one of these types: {', '.join(known)}."
        )
    architecture: type[Model] = importlib.import_module(f"{__name__}.{model_type}").ARCHITECTURE
    return architecture
