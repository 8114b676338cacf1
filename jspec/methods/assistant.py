"""Fits Gemma 4's assistant to its target."""

from jspec.api.config import EngineConfig, SpeculativeConfig
from jspec.convert import Repository
from jspec.drafters.assistant import AssistantDrafter
from jspec.layers import Placement
from jspec.loader.hf import parse_config
from jspec.loader.model import blaming
from jspec.loader.weights import plan_weights
from jspec.methods.base import DrafterPlan, Target, refuse_inapplicable
from jspec.models import Gemma4Assistant
from jspec.models.gemma4 import Gemma4
from jspec.utils.errors import SetupError

_DRAFTS = 4


def plan_assistant(
    repository: Repository,
    speculative: SpeculativeConfig,
    config: EngineConfig,
    place: Placement,
    target: Target,
) -> DrafterPlan:
    """vLLM counts it among the MTP heads."""
    refuse_inapplicable(speculative, "mtp")
    with blaming(repository.name):
        if speculative.method not in (None, "mtp"):
            raise SetupError(f"It is no drafter for {speculative.method!r}. Leave method out.")
        if not isinstance(target.model, Gemma4):
            raise SetupError("It drafts only for Gemma 4. Use a drafter made for this target.")
        if config.pipeline_parallel_size > 1 or place.split.tensor != target.model.split.tensor:
            raise SetupError(
                "It reads the target's cache, so both must be divided alike. Use no pipeline "
                "stages, no draft_tensor_parallel_size, and a tensor_parallel_size that divides "
                "its heads."
            )
        settings = parse_config(repository.read_json("config.json") or {})
        model = Gemma4Assistant(settings, place, target.model)
    weights = plan_weights(model, repository, config.load_format, speculative.quantization, place)
    limit = speculative.max_model_len or target.model.max_positions
    drafter = AssistantDrafter(model, target.model.hidden_size, limit)
    suspects = "it was published for another model, or the target was fine-tuned without it"
    description = f"the assistant {repository.name}"
    return DrafterPlan(description, drafter, model, weights, _DRAFTS, suspects)
