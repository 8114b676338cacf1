"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from typing import Any

from jspec.layers import Placement
from jspec.models._model import Config
from jspec.models.llama import Llama


class Qwen2(Llama):
    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        biases = {"qkv_bias": True, "output_bias": False}
        return super().attention_options(config, place, index) | biases


ARCHITECTURE = Qwen2
