"""DeepSeek-V3.2: sparse attention, for which every layer has an indexer of its own."""

from jspec.models._model import Config
from jspec.models.glm_moe_dsa import GLMSparse


class DeepSeekV32(GLMSparse):
    indexer_interleaves = False

    def reusing(self, config: Config) -> list[bool]:
        return [False] * int(config.num_hidden_layers)


ARCHITECTURE = DeepSeekV32
