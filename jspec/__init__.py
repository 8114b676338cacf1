"""Speculative decoding in JAX: the target's own output, sooner."""

from typing import TYPE_CHECKING, Any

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
from jspec.batch.frames import generate_table
from jspec.batch.ray_data import TableWorker
from jspec.comparison.measure import compare
from jspec.comparison.table import Comparison, Trial
from jspec.drafters import DraftContext, Drafter, Observation, Proposal
from jspec.layers import Block, CacheLayout
from jspec.llm import LLM
from jspec.plan.dry_run import dry_run
from jspec.plan.summary import PlanSummary
from jspec.sampling.custom import LogitsContext
from jspec.utils.errors import JspecError, RequestError, SetupError

if TYPE_CHECKING:
    from jspec.training.run import train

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
    "TableWorker",
    "Trial",
    "compare",
    "dry_run",
    "generate_table",
    "train",
]


def __getattr__(name: str) -> Any:
    """Training's libraries take seconds to import."""
    if name != "train":
        raise AttributeError(f"module 'jspec' has no attribute {name!r}")
    from jspec.training.run import train

    return train
