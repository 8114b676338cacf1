"""Drafting with Gemma 4's assistant, which keeps no cache and reads the target's.

Every step stands at the newest token's position, so a draft knows of the drafts before it only
through the state that they hand on.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jspec.drafters.base import DraftContext, Drafter, Observation, Proposal, limits_within
from jspec.drafters.learned import keep_newest
from jspec.drafters.trees import Expansion, Level, grow_tree
from jspec.layers import CacheLayout
from jspec.models import Gemma4Assistant
from jspec.sampling.tree import pick

Newest = Float[Array, "slots 1 embed"]
"""The target's state at the last position that it has run on."""


class AssistantDrafter(Drafter):
    branches = True

    def __init__(self, model: Gemma4Assistant, embed: int, max_length: int) -> None:
        self.model, self.embed, self.max_length = model, embed, max_length

    def init_state(self, layout: CacheLayout) -> Newest:
        return jnp.zeros((layout.num_slots, 1, self.embed), jnp.float32)

    def observe(self, state: Newest, seen: Observation) -> PyTree:
        return keep_newest(state, seen.hidden, seen)

    def propose(self, state: Newest, context: DraftContext) -> tuple[Proposal, Newest]:
        lengths = context.lengths
        # Until a sequence has two tokens, the target has run on nothing of it.
        limits = limits_within(context, self.max_length) * (lengths > 1)

        def run(tokens: Array, states: Array, step: Array | int) -> Expansion:
            block = context.block(tokens.clip(0), lengths - 1, (step < limits).astype(jnp.int32))
            embedded = context.target.embed(block.tokens)
            return Expansion(*self.model.step(embedded, states, block, context._target_cache))

        def expand(level: Level, _: None) -> tuple[Expansion, None]:
            tokens, states = (pick(part, level.beam) for part in (level.tree.tokens, level.memory))
            return run(tokens, states, level.step), None

        def draft(carry: tuple[Array, Array, Array], step: Array) -> tuple[PyTree, Array | None]:
            tokens, states, drafts = carry
            logits, states, _ = run(tokens, states, step)
            token, probs = context.sample(logits[:, 0], drafts, step)
            return (token[:, None].astype(jnp.int32), states, drafts.at[:, step].set(token)), probs

        anchor = context.last_tokens(1), state[context.slots]
        if context.num_nodes:
            return grow_tree(context, limits, run(*anchor, 0), expand)[0], state
        empty = jnp.zeros((len(lengths), context.num_drafts), jnp.int32)
        (*_, drafts), probs = lax.scan(draft, (*anchor, empty), jnp.arange(context.num_drafts))
        return Proposal(drafts, limits, None if probs is None else probs.swapaxes(0, 1)), state
