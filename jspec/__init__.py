"""Speculative decoding in JAX: the target's own output, sooner."""

from jspec.api.outputs import (
    ChoiceOutput,
    CompletionOutput,
    Logprob,
    RequestOutput,
    Results,
    Speculation,
)
from jspec.api.sampling_params import SamplingParams
from jspec.api.structured import StructuredOutputsParams
from jspec.comparison.measure import compare
from jspec.comparison.table import Comparison, Trial
from jspec.drafters import DraftContext, Drafter, Observation, Proposal
from jspec.layers import Block, CacheLayout
from jspec.llm import LLM
from jspec.plan.dry_run import dry_run
from jspec.plan.summary import PlanSummary
from jspec.sampling.custom import LogitsContext
from jspec.utils.errors import JspecError, RequestError, SetupError

__version__ = "0.2.0"
__all__ = [
    "LLM",
    "Block",
    "CacheLayout",
    "ChoiceOutput",
    "Comparison",
    "CompletionOutput",
    "DraftContext",
    "Drafter",
    "JspecError",
    "LogitsContext",
    "Logprob",
    "Observation",
    "PlanSummary",
    "Proposal",
    "RequestError",
    "RequestOutput",
    "Results",
    "SamplingParams",
    "SetupError",
    "Speculation",
    "StructuredOutputsParams",
    "Trial",
    "compare",
    "dry_run",
]
