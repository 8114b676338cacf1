"""The arguments of `LLM`, under vLLM's names. Command-line flags are generated from these."""

from jspec.api.config.engine import EngineConfig
from jspec.api.config.speculative import SpeculativeConfig

__all__ = ["EngineConfig", "SpeculativeConfig"]
