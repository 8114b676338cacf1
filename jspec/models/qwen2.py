"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from typing import Any

from jspec.models._model import Config
from jspec.models.llama import Llama


class Qwen2(Llama):
    def attention_options(self, config: Config) -> dict[str, Any]:
        return {"qkv_bias": True, "output_bias": False}


ARCHITECTURE = Qwen2
