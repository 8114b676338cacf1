"""GLM-4.5 to 4.7: DeepSeek's experts and MTP head, with grouped-query attention."""

import functools
from typing import Any

from jspec.layers import Placement, Rope
from jspec.layers.rope import rotated_size
from jspec.models._model import Config
from jspec.models.deepseek_v3 import DeepSeekMoE


class GLM4MoE(DeepSeekMoE):
    def make_rope(self, config: Config, head_dim: int, index: int) -> Rope | None:
        return super().make_rope(config, rotated_size(config.rope_parameters, head_dim), index)

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        norm = functools.partial(self.make_norm, config, place) if config.use_qk_norm else None
        return {"qkv_bias": config.attention_bias, "output_bias": False, "qk_norm": norm}


ARCHITECTURE = GLM4MoE
