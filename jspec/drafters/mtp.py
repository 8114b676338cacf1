"""Drafting with the target's own multi-token prediction head, for any number of drafts."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jspec.drafters.base import DraftContext, Drafter, Observation, Proposal
from jspec.layers import CacheLayout
from jspec.models import MTPHead
from pallas_kernels import Selection


class HeadState(NamedTuple):
    cache: PyTree
    hidden: Float[Array, "slots 1 embed"]
    """The head's output at each sequence's newest position, which predicts the first draft."""
    selection: Selection | None
    """That position's too, for a sparse head whose later steps share it."""


class MTPDrafter(Drafter):
    """Later drafts feed the head its own output in place of the target's.

    What those steps cache is a guess even if the drafts are right, so `observe` runs every
    committed position again, on the target's states.
    """

    def __init__(self, head: MTPHead, max_length: int) -> None:
        self.head = head
        self.max_length = max_length

    def init_state(self, layout: CacheLayout) -> HeadState:
        slots, selected = layout.num_slots, self.head.selected
        selection = Selection(
            *(jnp.zeros(s, jnp.int32) for s in [(slots, 1, selected), (slots, 1)])
        )
        return HeadState(
            self.head.decoder.init_cache(layout),
            jnp.zeros((slots, 1, self.head.hidden_size), jnp.float32),
            selection if selected else None,
        )

    def observe(self, state: HeadState, seen: Observation) -> HeadState:
        block = seen.block
        hidden, cache, selection = self.head(
            seen.target.embed(seen.next_tokens), seen.hidden, block, state.cache
        )
        is_last = (block.counts > 0) & (block.starts + block.counts == block.extent[1])
        slots = jnp.where(is_last, seen.slots, len(state.hidden))
        newest = jnp.arange(len(slots)), block.counts - 1
        hidden, selection = jax.tree.map(
            lambda held, new: held.at[slots, 0].set(new[newest], mode="drop"),
            (state.hidden, state.selection),
            (hidden, selection),
        )
        return HeadState(cache, hidden, selection)

    def propose(self, state: HeadState, context: DraftContext) -> tuple[Proposal, HeadState]:
        lengths, target = context.lengths, context.target
        # Until a sequence has two tokens, the head has seen nothing of it.
        limits = jnp.clip(self.max_length + 1 - lengths, 0, context.limits) * (lengths > 1)
        hidden, selection = jax.tree.map(lambda held: held[context.slots], state[1:])

        def choose(hidden: Array, drafts: Array, step: Array | int) -> tuple[Array, Array | None]:
            token, probs = context.sample(target.logits(hidden[:, 0]), drafts, step)
            return drafts.at[:, step].set(token), probs

        def draft(carry: tuple[Array, Array, PyTree], step: Array) -> tuple[PyTree, Array | None]:
            hidden, drafts, cache = carry
            tokens = lax.dynamic_index_in_dim(drafts, step - 1, axis=1)
            block = context.block(tokens, lengths - 2 + step, (step < limits).astype(jnp.int32))
            hidden, cache, _ = self.head(
                target.embed(tokens), hidden, replace(block, selection=selection), cache
            )
            drafts, probs = choose(hidden, drafts, step)
            return (hidden, drafts, cache), probs

        drafts, first = choose(hidden, jnp.zeros((len(lengths), context.num_drafts), jnp.int32), 0)
        (_, drafts, cache), rest = lax.scan(
            draft, (hidden, drafts, state.cache), jnp.arange(1, context.num_drafts)
        )
        probs = None if first is None or rest is None else jnp.concatenate([first[None], rest])
        proposal = Proposal(drafts, limits, None if probs is None else probs.swapaxes(0, 1))
        return proposal, state._replace(cache=cache)
