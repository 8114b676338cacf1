"""Speculative decoding in JAX: the target's own output, sooner."""

from jspec.drafters import DraftContext, Drafter, Observation, Proposal
from jspec.errors import JspecError, RequestError, SetupError
from jspec.layers import Block, CacheLayout
from jspec.llm import LLM
from jspec.outputs import CompletionOutput, Logprob, RequestOutput, Speculation
from jspec.sampling_params import SamplingParams
from jspec.structured import StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Block",
    "CacheLayout",
    "CompletionOutput",
    "DraftContext",
    "Drafter",
    "JspecError",
    "Logprob",
    "Observation",
    "Proposal",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SetupError",
    "Speculation",
    "StructuredOutputsParams",
]
