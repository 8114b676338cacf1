"""A smaller language model with the target's tokenizer, run token by token."""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.drafters.base import DraftContext, Drafter, Observation, Proposal, limits_within
from jspec.drafters.trees import Expansion, Level, grow_tree, over_beam
from jspec.layers import Block, CacheLayout
from jspec.layers.delta_net import map_recurrences
from jspec.models import Model, Output
from jspec.sampling.tree import pick


class DraftModel(Drafter):
    """Its state is the model's cache. It stops drafting for sequences past `max_length`."""

    branches = True

    def __init__(self, model: Model, max_length: int) -> None:
        self.model = model
        self.max_length = max_length

    def init_state(self, layout: CacheLayout) -> PyTree:
        return self.model.init_cache(layout)

    def observe(self, state: PyTree, seen: Observation) -> PyTree:
        if seen.proposed and not seen.from_tree:
            return state  # Cached while drafting.
        block = seen.block
        if seen.previous_tokens is not None and not seen.from_tree:
            # If the round before accepted all of this model's drafts, the last was never run.
            block = _starting_earlier(block, seen.previous_tokens)
        counts = jnp.clip(self.max_length - block.starts, 0, block.counts)
        return self.run(replace(block, counts=counts), state).cache

    def run(self, block: Block, cache: PyTree) -> Output:
        return self.model(block, cache)

    def logits(self, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows any_vocab"]:
        return self.model.logits(hidden)

    def propose(self, state: PyTree, context: DraftContext) -> tuple[Proposal, PyTree]:
        """Every step runs the two newest tokens.

        The first step has to: when all drafts are accepted, the last was never run. Doing the same
        in the others reads no more weights, and keeps a single copy of the model in the program.
        """
        limits = limits_within(context, self.max_length)
        if context.num_nodes:
            return self._grow(context, limits, state)

        def draft(carry: tuple[Array, Array, PyTree], step: Array) -> tuple[PyTree, Array | None]:
            pair, drafts, cache = carry
            logits, cache = self._run_pair(context, pair, step, step < limits, cache)
            token, probs = context.sample(logits, drafts, step)
            return (jnp.stack([pair[:, 1], token], 1), drafts.at[:, step].set(token), cache), probs

        drafts = jnp.zeros((len(limits), context.num_drafts), jnp.int32)
        (_, drafts, state), probs = lax.scan(
            draft, (context.last_tokens(2), drafts, state), jnp.arange(context.num_drafts)
        )
        return Proposal(drafts, limits, None if probs is None else probs.swapaxes(0, 1)), state

    def _run_pair(
        self,
        context: DraftContext,
        pair: Int[Array, "rows 2"],
        step: Int[Array, ""] | int,
        wanted: Bool[Array, " rows"],
        cache: PyTree,
    ) -> tuple[Float[Array, "rows any_vocab"], PyTree]:
        length = context.lengths + step
        count = jnp.minimum(length, 2)  # One, for a prompt of a single token.
        tokens = jnp.where(pair < 0, pair[:, 1:], pair)
        hidden, _, cache = self.run(context.block(tokens, length - count, count * wanted), cache)
        return self.logits(hidden[jnp.arange(len(count)), count - 1]), cache

    def _grow(
        self, context: DraftContext, limits: Int[Array, " rows"], cache: PyTree
    ) -> tuple[Proposal, PyTree]:
        """Each level runs the whole tree as the target will, so any architecture can draft one.

        Nothing of that stays cached: `observe` runs the path that was accepted.
        """

        def expand(level: Level, cache: PyTree) -> tuple[Expansion, PyTree]:
            block = context.tree_block(level.tree, level.step < limits, anchor=True)
            hidden, _, cache = self.run(block, cache)
            cache = map_recurrences(lambda held: held._replace(pending=None), cache)
            return Expansion(over_beam(self.logits, pick(hidden, level.beam + 1))), cache

        logits, cache = self._run_pair(context, context.last_tokens(2), 0, limits > 0, cache)
        return grow_tree(context, limits, Expansion(logits[:, None]), expand, cache)


def _starting_earlier(block: Block, previous: Int[Array, " rows"]) -> Block:
    """The block with one more token in front, in each row that has one."""
    grows = (previous >= 0) & (block.counts > 0)
    tokens = jnp.concatenate([jnp.maximum(previous, 0)[:, None], block.tokens], axis=1)
    tokens = jnp.where(grows[:, None], tokens, jnp.roll(tokens, -1, axis=1))
    return replace(block, tokens=tokens, starts=block.starts - grows, counts=block.counts + grows)
