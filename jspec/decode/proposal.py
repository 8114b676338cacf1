"""The first step of a round: asking the drafter, and keeping what can be verified."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.decode.state import DecodeBatch, State, StepFlags
from jspec.drafters import DraftContext, Drafter
from jspec.drafters.base import ask
from jspec.drafters.ngram_search import leading
from jspec.models import Model
from jspec.sampling.sampler import Sampler


class Drafts(NamedTuple):
    """A proposal whose first `lengths` tokens are in the vocabulary, and have pages."""

    tokens: Int[Array, "rows drafts"]
    lengths: Int[Array, " rows"]
    probs: Float[Array, "rows drafts vocab"] | None = None


def draft_context(
    target: Model, state: State, batch: DecodeBatch, sampler: Sampler, flags: StepFlags
) -> DraftContext:
    # The target adds a token of its own, so a row with room for n more can use n - 1 drafts.
    room = jnp.where(batch.active, batch.max_lengths - batch.lengths - 1, 0)
    return DraftContext(
        target=target,
        num_drafts=flags.num_drafts,
        slots=batch.slots,
        lengths=batch.lengths,
        limits=jnp.minimum(room, batch.max_drafts),
        _history=state.history,
        _sampler=sampler,
        _pages=batch.empty_block(flags.kernels),
    )


def propose(
    drafter: Drafter, state: State, batch: DecodeBatch, context: DraftContext, flags: StepFlags
) -> tuple[Drafts, State]:
    rows, limits = len(batch.slots), context.limits
    if not flags.num_drafts:
        return Drafts(jnp.zeros((rows, 0), jnp.int32), jnp.zeros(rows, jnp.int32)), state
    (tokens, lengths, probs), held = (
        (batch.drafts, state.drafter) if batch.drafts else ask(drafter, state.drafter, context)
    )
    usable = (tokens >= 0) & (tokens < context.target.vocab_size)
    if probs is not None:
        probs = probs.astype(jnp.float32)
        usable &= jnp.isfinite(probs.sum(-1))
    if not flags.forced_length:
        limits = jnp.minimum(
            limits if lengths is None else jnp.clip(lengths, 0, limits), leading(usable)
        )
    tokens, lengths = jnp.where(usable, tokens, 0), jnp.where(batch.one_token, 0, limits)
    drafts = Drafts(tokens.astype(jnp.int32), lengths.astype(jnp.int32), probs)
    return drafts, state._replace(drafter=held)
