"""Lookup's part of the plan: alone, or beside a drafter."""

from jspec.api.config import SpeculativeConfig
from jspec.drafters import Drafter
from jspec.drafters.combined import Combined
from jspec.drafters.ngram import NgramDrafter
from jspec.drafters.suffix import SuffixDrafter


def corpus_keeper(drafter: Drafter) -> SuffixDrafter | None:
    """The part of a drafter that searches earlier responses, if any does."""
    lookup = drafter.lookup if isinstance(drafter, Combined) else drafter
    return lookup if isinstance(lookup, SuffixDrafter) else None


def plan_lookup(speculative: SpeculativeConfig) -> tuple[str, NgramDrafter]:
    if speculative.lookup == "ngram":
        shortest, longest = speculative.ngram_range
        return f"n-gram lookup of {shortest} to {longest} tokens", NgramDrafter(shortest, longest)
    (shortest, longest), (tokens, responses) = speculative.suffix_range, speculative.corpus_limits
    description = f"suffix lookup of {shortest} to {longest} tokens"
    if not (tokens and responses):
        return f"{description} in the request alone", NgramDrafter(shortest, longest)
    description += f" in a corpus of up to {tokens:,} tokens and {responses:,} responses"
    return description, SuffixDrafter(shortest, longest, tokens, responses)
