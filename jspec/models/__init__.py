"""One file per architecture, named for the `model_type` in its config.json."""

import difflib
import importlib
import inspect
import pkgutil
from typing import Any

from jspec.layers.transformer_layer import run_deferring
from jspec.models._gemma4_assistant import Gemma4Assistant
from jspec.models._model import ALL_STREAMS, Model, Output
from jspec.models._mtp import MTPHead, MTPModules
from jspec.models._pipeline import Pipeline, run_slot
from jspec.models._stored import EXPERT, Source, StoredModule
from jspec.utils.errors import SetupError

__all__ = [
    "ALL_STREAMS",
    "EXPERT",
    "LAYER_CALLS",
    "Gemma4Assistant",
    "MTPHead",
    "MTPModules",
    "Model",
    "Output",
    "Pipeline",
    "Source",
    "StoredModule",
    "find_architecture",
    "language_model",
]

LAYER_CALLS = tuple(inspect.unwrap(call).__name__ for call in (run_deferring, run_slot))
"""The jitted functions through which a model runs its layers, as a jaxpr names them."""
# Multimodal types whose `text_config` says what it describes.
_WRAPPERS = "kimi_k25", "mistral3", "nemotron_h_omni"


def language_model(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config.json whose `model_type` names the architecture."""
    if isinstance(inner := config.get("llm_config"), dict):
        return inner if inner.get("model_type") == "nemotron_h" else config  # Under many names.
    inner = config.get("text_config")
    return inner if config.get("model_type") in _WRAPPERS and isinstance(inner, dict) else config


def find_architecture(model_type: Any) -> type[Model]:
    """The class that the file `<model_type>.py` offers as `ARCHITECTURE`."""
    known = [file.name for file in pkgutil.iter_modules(__path__) if not file.name.startswith("_")]
    name = str(model_type).removesuffix("_text")  # The language model of a multimodal one.
    if name in _WRAPPERS:
        raise SetupError(f"A {name} model needs a text_config. Correct config.json.")
    if name == "deepseek_v41":
        raise SetupError(
            "DeepSeek-V4.1 (model_type 'deepseek_v41') is not supported: it adds n-gram tables and "
            "caches that layers share. Use DeepSeek-V4, such as deepseek-ai/DeepSeek-V4-Flash."
        )
    if name not in known:
        known = sorted([*known, *_WRAPPERS])
        nearest = _nearest(name, known)
        hint = f" The nearest that is supported is {nearest!r}." if nearest else ""
        raise SetupError(
            f"The architecture {model_type!r} (model_type in config.json) is not supported.{hint} "
            f"Use a model of one of these types: {', '.join(known)}."
        )
    architecture: type[Model] = importlib.import_module(f"{__name__}.{name}").ARCHITECTURE
    return architecture


def _nearest(name: str, known: list[str]) -> str | None:
    """Of the same family, which a type's first three letters tell. Ties go to the later one."""
    family = [other for other in known if other[:3] == name[:3]]
    return next(iter(difflib.get_close_matches(name[:80], family, 1, cutoff=0.5)), None)
