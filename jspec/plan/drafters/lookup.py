"""Lookup's part of the plan: alone, or beside a drafter."""

from dataclasses import replace

from jspec.config import EngineConfig, SpeculativeConfig
from jspec.config.speculative import LOOKUPS
from jspec.drafters import Drafter
from jspec.drafters.draft_model import DraftModel
from jspec.drafters.ngram import NgramDrafter
from jspec.drafters.suffix import SuffixDrafter
from jspec.drafters.takeover import Combined
from jspec.layers import Placement
from jspec.plan.drafters.base import DrafterPlan, Target
from jspec.plan.drafters.choice import plan_drafter

_SUFFIX_DRAFTS = 8


def plan_drafting(
    config: EngineConfig, place: Placement, target: Target | None
) -> DrafterPlan | None:
    """`plan_drafter`, with the lookup that the keys ask for."""
    speculative = config.speculative_config
    if speculative is None or speculative.lookup is None:
        return plan_drafter(config, place, target)
    description, lookup = _lookup(speculative)
    if speculative.method in LOOKUPS:
        drafts = min(_SUFFIX_DRAFTS, lookup.longest) if speculative.method == "suffix" else None
        return DrafterPlan(description, lookup, num_drafts=drafts)
    if (inner := plan_drafter(config, place, target)) is None:
        return None
    description = f"{inner.description}, with {description}"
    return replace(inner, description=description, drafter=Combined(lookup, inner.drafter))


def corpus_keeper(drafter: Drafter) -> SuffixDrafter | None:
    """The part of a drafter that searches earlier responses, if any does."""
    lookup = drafter.lookup if isinstance(drafter, Combined) else drafter
    return lookup if isinstance(lookup, SuffixDrafter) else None


def can_lag(drafter: Drafter, has_window_pool: bool) -> bool:
    """A draft model can catch up from tokens alone, unless its old pages have been given back."""
    inner = drafter.inner if isinstance(drafter, Combined) else drafter
    return isinstance(inner, DraftModel) and not (has_window_pool and inner.model.window)


def _lookup(speculative: SpeculativeConfig) -> tuple[str, NgramDrafter]:
    if speculative.lookup == "ngram":
        shortest, longest = speculative.ngram_range
        return f"n-gram lookup of {shortest} to {longest} tokens", NgramDrafter(shortest, longest)
    (shortest, longest), (tokens, responses) = speculative.suffix_range, speculative.corpus_limits
    description = f"suffix lookup of {shortest} to {longest} tokens"
    if not (tokens and responses):
        return f"{description} in the request alone", NgramDrafter(shortest, longest)
    description += f" in a corpus of up to {tokens:,} tokens and {responses:,} responses"
    return description, SuffixDrafter(shortest, longest, tokens, responses)
