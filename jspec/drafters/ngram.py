"""Prompt lookup: find where the text's ending occurred before, and propose what followed it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jspec.drafters.base import DraftContext, Drafter, Proposal

_STRETCH = 2048  # Positions searched at a time, so that cost follows the text and not its limit.


class NgramDrafter(Drafter):
    """The longest match of `shortest` to `longest` tokens wins, and among equals the latest."""

    def __init__(self, shortest: int, longest: int) -> None:
        self.shortest, self.longest = shortest, longest

    def propose(self, state: PyTree, context: DraftContext) -> tuple[Proposal, PyTree]:
        lengths, longest, limit = context.lengths[:, None], self.longest, context.max_length
        stretch = min(_STRETCH, limit)
        ending = context.last_tokens(longest)

        def search(index: Array, best: Array) -> Array:
            # A candidate is the position after a match: in "a b c a b", position 2 matches twice.
            candidates = index * stretch + jnp.arange(stretch)[None]
            text = context.tokens(index * stretch + jnp.arange(-longest, stretch)[None])
            matching, sizes = candidates < lengths, jnp.zeros_like(candidates)
            for back in reversed(range(longest)):
                before = text[:, back : back + stretch]
                matching &= (before == ending[:, back, None]) & (before >= 0)
                sizes += matching
            return jnp.maximum(best, jnp.max(sizes * limit + candidates % limit, axis=1))

        stretches = -(-jnp.max(lengths) // stretch) if limit > stretch else 1
        best = lax.fori_loop(0, stretches, search, jnp.zeros_like(context.lengths))
        size, start = jnp.divmod(best, limit)

        # A continuation that reaches the end of the text is a cycle, so it starts over.
        period = jnp.maximum(lengths - start[:, None], 1)
        tokens = context.tokens(start[:, None] + jnp.arange(context.num_drafts)[None] % period)
        return Proposal(tokens, jnp.where(size >= self.shortest, context.num_drafts, 0)), state
