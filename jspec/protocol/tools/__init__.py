"""How models write tool calls: a file for each format, under vLLM's names."""

from jspec.protocol.tools import deepseek_v3, glm47, hermes, llama3_json, openai, qwen3_xml
from jspec.protocol.tools.base import Format, Schemas, ToolCall

__all__ = ["FORMATS", "Format", "Schemas", "ToolCall"]

FORMATS = {
    "hermes": hermes.FORMAT,
    "qwen3_xml": qwen3_xml.FORMAT,
    "qwen3_coder": qwen3_xml.FORMAT,
    "glm45": glm47.FORMAT,
    "glm47": glm47.FORMAT,
    "deepseek_v3": deepseek_v3.FORMAT,
    "llama3_json": llama3_json.FORMAT,
    "openai": openai.FORMAT,
}
