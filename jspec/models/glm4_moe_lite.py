"""GLM-4.7-Flash: DeepSeek-V3, with a list of the layers that have experts."""

from jspec.models._model import Config
from jspec.models.deepseek_v3 import DeepSeekV3


class GLM4MoELite(DeepSeekV3):
    def has_experts(self, config: Config, index: int) -> bool:
        return index == config.num_hidden_layers or config.mlp_layer_types[index] == "sparse"


ARCHITECTURE = GLM4MoELite
