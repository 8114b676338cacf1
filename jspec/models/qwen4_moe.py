"""Qwen4 with a mixture of experts in every layer."""

from jspec.models.qwen3_5_moe import Qwen35MoE
from jspec.models.qwen4 import Qwen4


class Qwen4MoE(Qwen4, Qwen35MoE):
    pass


ARCHITECTURE = Qwen4MoE
