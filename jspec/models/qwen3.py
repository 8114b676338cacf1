"""Qwen3: Llama with each head's queries and keys normalised before the rotation."""

from typing import Any

from jspec.models._model import Config
from jspec.models.llama import Llama


class Qwen3(Llama):
    def attention_options(self, config: Config) -> dict[str, Any]:
        return super().attention_options(config) | {"qk_norm_eps": config.rms_norm_eps}


ARCHITECTURE = Qwen3
