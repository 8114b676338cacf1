"""Kimi K2, and the language model of K2.5: DeepSeek-V3 without an MTP head."""

from jspec.models.deepseek_v3 import DeepSeekV3


class KimiK2(DeepSeekV3):
    config_type = "deepseek_v3"
    has_head = False


ARCHITECTURE = KimiK2
