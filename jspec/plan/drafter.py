"""The drafter's part of the plan."""

from dataclasses import dataclass

from convert import open_repository
from jspec.config import EngineConfig, SpeculativeConfig
from jspec.drafters import Drafter
from jspec.drafters.draft_model import DraftModel
from jspec.drafters.ngram import NgramDrafter
from jspec.drafters.none import NoDrafter
from jspec.errors import SetupError
from jspec.layers import Placement
from jspec.models import Model
from jspec.plan.model import Weights, build_model, match_weights, read_config
from jspec.plan.problems import Problems
from jspec.plan.text import Tokenizer, check_same_tokens, load_tokenizer


@dataclass(frozen=True)
class DrafterPlan:
    description: str
    drafter: Drafter
    model: Model | None = None
    """The part of `drafter` that has to be loaded."""
    weights: Weights | None = None


def plan_drafter(
    config: EngineConfig, place: Placement, tokenizer: Tokenizer | None
) -> DrafterPlan:
    speculative = config.speculative_config
    if speculative is None:
        return DrafterPlan("none", NoDrafter())
    if isinstance(speculative.model, Drafter):
        return DrafterPlan(type(speculative.model).__name__, speculative.model)
    if speculative.model is None:
        shortest, longest = speculative.ngram_range
        description = f"n-gram lookup of {shortest} to {longest} tokens"
        return DrafterPlan(description, NgramDrafter(shortest, longest))
    return _plan_draft_model(speculative.model, speculative, config, place, tokenizer)


def _plan_draft_model(
    name: str,
    speculative: SpeculativeConfig,
    config: EngineConfig,
    place: Placement,
    tokenizer: Tokenizer | None,
) -> DrafterPlan:
    repository = open_repository(name, speculative.revision, config.download_dir)
    model = build_model(name, read_config(repository), place)
    problems = Problems()
    with problems.collect():
        own = None if tokenizer is None else load_tokenizer(repository, config.trust_remote_code)
        if own is not None:
            check_same_tokens(tokenizer, own, name)
    with problems.collect():
        weights = match_weights(model, repository, config.load_format)
    problems.refuse_if_any()
    limits = (model.max_positions, model.window, speculative.max_model_len)
    return DrafterPlan(name, DraftModel(model, min(filter(None, limits))), model, weights)


def check_taps(drafter: Drafter, target: Model) -> None:
    if not all(tap in range(len(target.layers) + 1) for tap in drafter.taps):
        raise SetupError(
            f"The drafter taps layers {list(drafter.taps)}, but the target has "
            f"{len(target.layers)}. Use taps from 0 to {len(target.layers)}."
        )
