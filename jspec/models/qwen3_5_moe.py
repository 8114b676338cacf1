"""Qwen3.5 with a mixture of experts in every layer."""

from jspec.models._model import Config
from jspec.models.qwen3_5 import Qwen35


class Qwen35MoE(Qwen35):
    def has_experts(self, config: Config, index: int) -> bool:
        return True


ARCHITECTURE = Qwen35MoE
