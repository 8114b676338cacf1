"""Mistral: Llama without biases. Early versions attend through a sliding window."""

from typing import Any

from jspec.layers import Placement
from jspec.models._model import Config
from jspec.models.llama import Llama


class Mistral(Llama):
    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        window = config.sliding_window
        if getattr(config, "layer_types", None):  # Ministral's: only some layers have it.
            window = super().attention_options(config, place, index)["window"]
        return {"qkv_bias": False, "output_bias": False, "window": window}


ARCHITECTURE = Mistral
