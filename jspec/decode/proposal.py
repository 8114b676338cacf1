"""The first step of a round: asking the drafter, and keeping what can be verified."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.decode.state import DecodeBatch, State, StepFlags
from jspec.drafters import DraftContext, Drafter
from jspec.drafters.base import ask
from jspec.drafters.ngram_search import leading
from jspec.drafters.trees import as_tree
from jspec.layers import Block
from jspec.models import Model
from jspec.sampling.sampler import Sampler
from jspec.sampling.tree import Tree


class Drafts(NamedTuple):
    """A proposal whose first `lengths` tokens are in the vocabulary, and have pages."""

    tokens: Int[Array, "rows drafts"]
    lengths: Int[Array, " rows"]
    probs: Float[Array, "rows drafts vocab"] | None = None
    tree: Tree | None = None
    """If the tokens are the nodes of one."""

    def block(self, context: DraftContext, active: Bool[Array, " rows"]) -> Block:
        """What the target runs on: each row's anchor, and then its drafts."""
        if self.tree:
            return context.tree_block(self.tree, active, anchor=True)
        tokens = jnp.hstack([context.last_tokens(1).clip(0), self.tokens])
        return context.block(tokens, context.lengths - 1, jnp.where(active, self.lengths + 1, 0))


def draft_context(
    target: Model, state: State, batch: DecodeBatch, sampler: Sampler, flags: StepFlags
) -> DraftContext:
    # The target adds a token of its own, so a row with room for n more can use n - 1 drafts.
    room = jnp.where(batch.active, batch.max_lengths - batch.lengths - 1, 0)
    return DraftContext(
        target=target,
        num_drafts=flags.num_drafts,
        num_nodes=flags.num_nodes,
        num_children=flags.num_children,
        slots=batch.slots,
        lengths=batch.lengths,
        limits=jnp.minimum(room, batch.max_drafts),
        _room=batch.places - batch.lengths,
        _history=state.history,
        _sampler=sampler,
        _pages=batch.empty_block(flags.kernels),
        _target_cache=state.cache,
    )


def propose(
    drafter: Drafter, state: State, batch: DecodeBatch, context: DraftContext, flags: StepFlags
) -> tuple[Drafts, State]:
    rows, limits = len(batch.slots), context.limits
    if not flags.num_drafts:
        return Drafts(jnp.zeros((rows, 0), jnp.int32), jnp.zeros(rows, jnp.int32)), state
    proposal, held = (
        (batch.drafts, state.drafter) if batch.drafts else ask(drafter, state.drafter, context)
    )
    state = state._replace(drafter=held)
    if flags.num_nodes:
        room = jnp.where(batch.one_token, 0, batch.places - batch.lengths)
        tree = as_tree(proposal, context).first(room)
        return Drafts(tree.tokens, tree.sizes, tree=tree), state
    tokens, lengths, probs, _ = proposal
    usable = (tokens >= 0) & (tokens < context.target.vocab_size)
    if probs is not None:
        probs = probs.astype(jnp.float32)
        usable &= jnp.isfinite(probs.sum(-1))
    if not flags.forced_length:
        limits = jnp.minimum(
            limits if lengths is None else jnp.clip(lengths, 0, limits), leading(usable)
        )
    tokens, lengths = jnp.where(usable, tokens, 0), jnp.where(batch.one_token, 0, limits)
    return Drafts(tokens.astype(jnp.int32), lengths.astype(jnp.int32), probs), state
