"""How models write tool calls: a file for each format, under vLLM's names."""

from jspec.protocol.tools import (
    deepseek_v3,
    gemma4,
    glm47,
    hermes,
    invoke,
    kimi_k2,
    listed,
    llama3_json,
    mistral,
    muse_glimmer,
    olmo3,
    openai,
    qwen3_xml,
)
from jspec.protocol.tools.base import Format, Schemas, ToolCall, random_id

__all__ = ["FORMATS", "Format", "Schemas", "ToolCall", "random_id"]

FORMATS = {
    "hermes": hermes.FORMAT,
    "qwen3_xml": qwen3_xml.FORMAT,
    "qwen3_coder": qwen3_xml.FORMAT,
    "qwen4": qwen3_xml.QWEN4,
    "glm45": glm47.FORMAT,
    "glm47": glm47.FORMAT,
    "deepseek_v3": deepseek_v3.FORMAT,
    "llama3_json": llama3_json.FORMAT,
    "openai": openai.FORMAT,
    "deepseek_v32": invoke.DEEPSEEK_V32,
    "deepseek_v4": invoke.DEEPSEEK_V4,
    "gemma4": gemma4.FORMAT,
    "granite": listed.GRANITE,
    "granite4": hermes.FORMAT,
    "granite_toolcall_parser": qwen3_xml.FORMAT,
    "kimi_k2": kimi_k2.FORMAT,
    "minimax_m2": invoke.MINIMAX_M2,
    "mistral": mistral.FORMAT,
    "muse_glimmer": muse_glimmer.FORMAT,
    "olmo3": olmo3.FORMAT,
    "phi4_mini_json": listed.PHI4_MINI,
}
