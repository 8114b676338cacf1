"""Qwen3: Llama with each head's queries and keys normalised before the rotation."""

import functools
from typing import Any

from jspec.layers import Placement
from jspec.models._model import Config
from jspec.models.llama import Llama


class Qwen3(Llama):
    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        norm = functools.partial(self.make_norm, config, place)
        return super().attention_options(config, place, index) | {"qk_norm": norm}


ARCHITECTURE = Qwen3
