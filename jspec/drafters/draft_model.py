"""A smaller language model with the target's tokenizer, run token by token."""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jspec.drafters.base import DraftContext, Drafter, Observation, Proposal, limits_within
from jspec.layers import Block, CacheLayout
from jspec.models import Model, Output


class DraftModel(Drafter):
    """Its state is the model's cache. It stops drafting for sequences past `max_length`."""

    def __init__(self, model: Model, max_length: int) -> None:
        self.model = model
        self.max_length = max_length

    def init_state(self, layout: CacheLayout) -> PyTree:
        return self.model.init_cache(layout)

    def observe(self, state: PyTree, seen: Observation) -> PyTree:
        if seen.proposed:
            return state  # Cached while drafting.
        block = seen.block
        if seen.previous_tokens is not None:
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
        rows = jnp.arange(len(limits))

        def draft(carry: tuple[Array, Array, PyTree], step: Array) -> tuple[PyTree, Array | None]:
            pair, drafts, cache = carry
            length = context.lengths + step
            count = jnp.minimum(length, 2)  # One, for a prompt of a single token.
            tokens = jnp.where(pair < 0, pair[:, 1:], pair)
            block = context.block(tokens, length - count, jnp.where(step < limits, count, 0))
            hidden, _, cache = self.run(block, cache)
            token, probs = context.sample(self.logits(hidden[rows, count - 1]), drafts, step)
            return (jnp.stack([pair[:, 1], token], 1), drafts.at[:, step].set(token), cache), probs

        drafts = jnp.zeros((len(rows), context.num_drafts), jnp.int32)
        (_, drafts, state), probs = lax.scan(
            draft, (context.last_tokens(2), drafts, state), jnp.arange(context.num_drafts)
        )
        return Proposal(drafts, limits, None if probs is None else probs.swapaxes(0, 1)), state


def _starting_earlier(block: Block, previous: Int[Array, " rows"]) -> Block:
    """The block with one more token in front, in each row that has one."""
    grows = (previous >= 0) & (block.counts > 0)
    tokens = jnp.concatenate([jnp.maximum(previous, 0)[:, None], block.tokens], axis=1)
    tokens = jnp.where(grows[:, None], tokens, jnp.roll(tokens, -1, axis=1))
    return replace(block, tokens=tokens, starts=block.starts - grows, counts=block.counts + grows)
