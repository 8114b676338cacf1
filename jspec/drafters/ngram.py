"""Prompt lookup: find where the text's ending occurred before, and propose what followed it."""

import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from jspec.drafters.base import DraftContext, Proposal
from jspec.drafters.combined import Lookup
from jspec.drafters.ngram_search import best_match, leading

_STRETCH = 2048


class NgramDrafter(Lookup):
    """The longest match of `shortest` to `longest` tokens wins, and among equals the latest."""

    def __init__(self, shortest: int, longest: int) -> None:
        self.shortest, self.longest = shortest, longest

    def find(
        self, state: PyTree, context: DraftContext
    ) -> tuple[Int[Array, " rows"], Int[Array, "rows drafts"]]:
        """The size of each row's best match, and what followed it."""
        ending, stretch = context.last_tokens(self.longest), min(_STRETCH, context.max_length)
        size, place = best_match(ending, context.tokens, context.lengths.max(), stretch)
        # A continuation that reaches the end of the text is a cycle, so it starts over.
        period = jnp.maximum(context.lengths - place, 1)[:, None]
        return size, context.tokens(place[:, None] + jnp.arange(context.num_drafts)[None] % period)

    def offer(self, state: PyTree, context: DraftContext) -> tuple[Proposal, bool, PyTree]:
        size, tokens = self.find(state, context)
        lengths = jnp.where(size >= self.shortest, leading(tokens >= 0), 0)
        return Proposal(tokens, lengths), True, state
