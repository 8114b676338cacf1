"""Speculative decoding in JAX: the target's own output, sooner."""

from typing import TYPE_CHECKING, Any

from jspec.api.absent import missing_import
from jspec.api.beams import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
from jspec.api.inputs import LoRARequest, PromptType, TextPrompt, TokensPrompt
from jspec.api.metrics import Counter, Gauge, Histogram, Metric, Vector
from jspec.api.outputs import (
    ChoiceOutput,
    CompletionOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
    Results,
    Speculation,
)
from jspec.api.sampling_params import RequestOutputKind, SamplingParams
from jspec.api.structured import StructuredOutputsParams
from jspec.batch.frames import generate_table
from jspec.batch.ray_data import TableWorker
from jspec.comparison.measure import compare
from jspec.comparison.table import Comparison, Trial
from jspec.compat.arguments import EngineArgs, FlexibleArgumentParser
from jspec.compat.llm_engine import LLMEngine
from jspec.compat.modules import add_module_names, cleanup_dist_env_and_memory
from jspec.drafters import DraftContext, Drafter, Observation, Proposal
from jspec.layers import Block, CacheLayout
from jspec.llm import LLM
from jspec.plan.dry_run import dry_run
from jspec.plan.summary import PlanSummary
from jspec.sampling.custom import LogitsContext
from jspec.utils.errors import JspecError, RequestError, SetupError
from jspec.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from jspec.training.run import train

__all__ = [
    "LLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "Block",
    "CacheLayout",
    "ChoiceOutput",
    "Comparison",
    "CompletionOutput",
    "Counter",
    "DraftContext",
    "Drafter",
    "EngineArgs",
    "FlexibleArgumentParser",
    "Gauge",
    "Histogram",
    "JspecError",
    "LLMEngine",
    "LoRARequest",
    "LogitsContext",
    "Logprob",
    "Metric",
    "Observation",
    "PlanSummary",
    "PromptType",
    "Proposal",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "Results",
    "SamplingParams",
    "SetupError",
    "Speculation",
    "StructuredOutputsParams",
    "TableWorker",
    "TextPrompt",
    "TokensPrompt",
    "Trial",
    "Vector",
    "cleanup_dist_env_and_memory",
    "compare",
    "dry_run",
    "generate_table",
    "train",
]
add_module_names()


def __getattr__(name: str) -> Any:
    """Training's libraries take seconds to import."""
    if name != "train":
        raise missing_import(name)
    from jspec.training.run import train

    return train
