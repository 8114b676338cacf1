"""Gemma 3's language model: Gemma 2 with norms on queries and keys, in place of capped scores."""

import functools
from typing import Any

from jspec.layers import Placement, Rope
from jspec.models._model import Config
from jspec.models.gemma2 import Gemma2
from jspec.utils.errors import SetupError


class Gemma3(Gemma2):
    def make_rope(self, config: Config, head_dim: int, index: int) -> Rope:
        return Rope.from_parameters(config.rope_parameters[config.layer_types[index]], head_dim)

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        if getattr(config, "attn_logit_softcapping", None):  # Libraries differ on what it means.
            raise SetupError(
                "attn_logit_softcapping is not supported. Use a checkpoint without it."
            )
        norm = functools.partial(self.make_norm, config, place)
        return super().attention_options(config, place, index) | {"qk_norm": norm}


ARCHITECTURE = Gemma3
