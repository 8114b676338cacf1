"""Mistral: Llama without biases. Early versions attend through a sliding window."""

from typing import Any

from jspec.layers import Placement
from jspec.models._model import Config
from jspec.models.llama import Llama


class Mistral(Llama):
    def __init__(self, config: Config, place: Placement) -> None:
        super().__init__(config, place)
        self.window = config.sliding_window

    def attention_options(self, config: Config) -> dict[str, Any]:
        return {"qkv_bias": False, "output_bias": False}


ARCHITECTURE = Mistral
