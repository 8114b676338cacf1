"""Qwen3.8-Flash-Next, which had Qwen4's architecture before it had the name."""

from jspec.models.qwen4_moe import Qwen4MoE

ARCHITECTURE = Qwen4MoE
