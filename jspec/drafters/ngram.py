"""Prompt lookup: find where the text's ending occurred before, and propose what followed it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from jspec.drafters.base import DraftContext, Proposal
from jspec.drafters.combined import Lookup
from jspec.drafters.ngram_search import best_match, best_matches, leading
from jspec.drafters.trees import as_proposal
from jspec.sampling.tree import Tree

_STRETCH = 2048
_FADING = 0.3  # What each further token takes from the logarithm of a match's chance.


class NgramDrafter(Lookup):
    """The longest match of `shortest` to `longest` tokens wins, and among equals the latest."""

    branches = True

    def __init__(self, shortest: int, longest: int) -> None:
        self.shortest, self.longest = shortest, longest

    def find(
        self, state: PyTree, context: DraftContext
    ) -> tuple[Int[Array, " rows"], Int[Array, "rows drafts"]]:
        """The size of each row's best match, and what followed it."""
        ending, stretch = context.last_tokens(self.longest), min(_STRETCH, context.max_length)
        size, place = best_match(ending, context.tokens, context.lengths.max(), stretch)
        return size, _following(context, place[:, None])[:, 0]

    def find_several(
        self, state: PyTree, context: DraftContext
    ) -> tuple[Int[Array, "rows matches"], Int[Array, "rows matches drafts"]]:
        """`find` for the best few."""
        ending, stretch = context.last_tokens(self.longest), min(_STRETCH, context.max_length)
        search = ending, context.tokens, context.lengths.max(), stretch
        sizes, places = best_matches(*search, context.beam)
        return sizes, _following(context, places)

    def offer(self, state: PyTree, context: DraftContext) -> tuple[Proposal, bool, PyTree]:
        if context.num_nodes:
            sizes, tokens = self.find_several(state, context)
            return _vote(jnp.where(sizes >= self.shortest, sizes, 0), tokens, context), True, state
        size, tokens = self.find(state, context)
        lengths = jnp.where(size >= self.shortest, leading(tokens >= 0), 0)
        return Proposal(tokens, lengths), True, state


def _following(
    context: DraftContext, places: Int[Array, "rows matches"]
) -> Int[Array, "rows matches drafts"]:
    """A continuation that reaches the end of the text is a cycle, so it starts over."""
    period = jnp.maximum(context.lengths[:, None] - places, 1)[..., None]
    positions = places[..., None] + jnp.arange(context.num_drafts)[None, None] % period
    return context.tokens(positions.reshape(len(places), -1)).reshape(positions.shape)


def _vote(
    sizes: Int[Array, "rows matches"],
    tokens: Int[Array, "rows matches drafts"],
    context: DraftContext,
) -> Proposal:
    """The tree of what followed the matches. A path's chance grows with those that agree on it."""
    rows, _, depth = tokens.shape
    steps, votes = jnp.arange(depth), jax.nn.softmax(1.0 * sizes, where=sizes > 0)
    agree = jnp.cumprod(tokens[:, :, None] == tokens[:, None], -1) * votes[:, None, :, None]
    usable = (sizes[..., None] > 0) & (jnp.cumprod(tokens >= 0, -1) > 0)
    scores = jnp.where(usable, jnp.log(agree.sum(2)) - _FADING * steps[None, None], -jnp.inf)
    paths = jnp.where(jnp.tri(depth, dtype=bool)[None, None], tokens[:, :, None], -1)
    flat = paths.reshape(rows, -1, depth), scores.reshape(rows, -1)
    return as_proposal(Tree.best(*flat, context.num_nodes))
