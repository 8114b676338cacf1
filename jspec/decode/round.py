"""One round: propose, score, accept, commit. Plain decoding is a round with no drafts."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from jspec.decode.state import DecodeBatch, State, StepFlags
from jspec.drafters import DraftContext, Drafter, Observation, Proposal
from jspec.drafters.base import ask, read_history
from jspec.drafters.combined import observe_beside, propose_beside
from jspec.drafters.ngram_search import leading
from jspec.drafters.none import NoDrafter
from jspec.drafters.prediction import advance, align
from jspec.models import Model
from jspec.sampling.logprobs import Logprobs
from jspec.sampling.sampler import Sampler


class Carry(NamedTuple):
    """Everything that a round changes."""

    state: State
    rows: DecodeBatch
    sampler: PyTree


class Round(NamedTuple):
    """What a round tells the host."""

    tokens: Int[Array, "*rounds rows drafts+1"]
    counts: Int[Array, "*rounds rows"]
    """How many of `tokens` were committed."""
    drafted: Int[Array, "*rounds rows"]
    failed: Bool[Array, "*rounds rows"]
    """The target's logits for the next token were not finite."""
    logprobs: Logprobs | None
    cursors: Int[Array, "*rounds rows"] | None
    """How far into its prediction each row has come, if any row has one."""


def run_round(
    target: Model, drafter: Drafter, carry: Carry, settings: StepFlags
) -> tuple[Carry, Round]:
    state, rows, _ = carry
    predictions = rows.predictions
    steps, resting = jnp.arange(settings.num_drafts + 1)[None], not settings.num_drafts

    with jax.named_scope("propose"):
        sampler, context = draft_context(target, carry, settings)
        proposal, drafter_state, replaced, match = propose(drafter, state.drafter, rows, context)
        drafts, drafted, _ = proposal
        assert drafted is not None
        if settings.forced_length:
            drafted = context.limits

    with jax.named_scope("score"):
        anchor = read_history(state.history, rows.slots, rows.lengths[:, None] - 1)
        block = rows.block(
            tokens=jnp.concatenate([anchor, drafts], axis=1),
            starts=rows.lengths - 1,
            counts=jnp.where(rows.active, drafted + 1, 0),
            kernels=settings.kernels,
        )
        output = target(block, state.cache, drafter.taps)

    with jax.named_scope("accept"):
        judgement = sampler.judge(target, output.hidden, drafts, drafted, proposal.probs)
        accepted, own_token, broken, _ = judgement
        if settings.forced_length:
            accepted = jnp.minimum(_forced(settings.forced_length - 1, rows.lengths), drafted)
        tokens = jnp.where(
            steps < accepted[:, None], jnp.roll(block.tokens, -1, axis=1), own_token[:, None]
        )

    with jax.named_scope("commit"):
        counts, stopped, failed = _cut(
            tokens, jnp.where(rows.active, accepted + 1, 0), broken, rows
        )
        kept = steps < counts[:, None]
        positions = jnp.where(kept, rows.lengths[:, None] + steps, state.history.shape[1])
        history = state.history.at[rows.slots[:, None], positions].set(tokens, mode="drop")
        committed, previous = replace(block, counts=counts), context.last_tokens(2)[:, 0]
        seen = Observation(
            target, rows.slots, committed, tokens, output.hidden, output.taps, not resting, previous
        )
        if predictions is not None:
            drafter_state = observe_beside(drafter, drafter_state, seen, replaced, len(history))
            predictions = advance(predictions, match, tokens, kept)
        elif not (resting and settings.deferred_prefill):
            drafter_state = drafter.observe(drafter_state, seen)
        lengths = rows.lengths + counts
        sampler_state, logprobs = sampler.commit(judgement, tokens, kept)
        carry = Carry(
            state._replace(history=history, cache=output.cache, drafter=drafter_state),
            rows._replace(
                lengths=lengths,
                max_lengths=jnp.where(stopped | failed, lengths, rows.max_lengths),
                predictions=predictions,
            ),
            sampler_state,
        )

    cursors = None if predictions is None else predictions.cursors
    return carry, Round(tokens, counts, drafted, failed, logprobs, cursors)


def propose(
    drafter: Drafter, state: PyTree, rows: DecodeBatch, context: DraftContext
) -> tuple[Proposal, PyTree, Bool[Array, " rows"], PyTree]:
    """Also the rows drafted from their predictions, and where those were found to match."""
    match = None
    if rows.predictions is not None:
        match, predicted, sure = align(rows.predictions, context)
    if given := rows.drafts:
        return Proposal(given.tokens, given.lengths), state, given.replaced, match
    if rows.predictions is None:
        proposal, state = ask(drafter if context.num_drafts else NoDrafter(), state, context)
        replaced = jnp.zeros_like(rows.active)
    else:
        proposal, state, replaced = propose_beside(drafter, state, context, predicted, sure)
    return _usable(proposal, context), state, replaced, match


def draft_context(target: Model, carry: Carry, settings: StepFlags) -> tuple[Sampler, DraftContext]:
    state, rows, sampler_state = carry
    sampler = Sampler(
        rows.sampling, sampler_state, rows.lengths, settings.sampling, settings.kernels
    )
    nothing = jnp.zeros_like(rows.lengths)
    most = settings.num_drafts * rows.speculating
    return sampler, DraftContext(
        target=target,
        num_drafts=settings.num_drafts,
        slots=rows.slots,
        lengths=rows.lengths,
        # The target adds a token of its own, so a row with room for n more can use n - 1 drafts.
        limits=jnp.clip(rows.max_lengths - rows.lengths - 1, 0, most),
        _history=state.history,
        _sampler=sampler,
        _pages=rows.block(nothing[:, None], nothing, nothing, settings.kernels),
    )


def _usable(proposal: Proposal, context: DraftContext) -> Proposal:
    """Cut each row's drafts before the first that cannot be used."""
    (tokens, lengths, probs), limits = proposal, context.limits
    usable = (tokens >= 0) & (tokens < context.target.vocab_size)
    if probs is not None:
        probs = probs.astype(jnp.float32)
        usable &= jnp.isfinite(probs.sum(-1))
    if lengths is not None:
        limits = jnp.clip(lengths, 0, limits)
    lengths = jnp.minimum(limits, leading(usable)).astype(jnp.int32)
    return Proposal(jnp.where(usable, tokens, 0).astype(jnp.int32), lengths, probs)


def _forced(mean: float, lengths: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """Whole numbers with that mean, as random as the lengths that they are drawn from."""
    keys = jax.vmap(jax.random.key)(lengths)
    return int(mean) + (jax.vmap(jax.random.uniform)(keys) < mean % 1)


def _cut(
    tokens: Int[Array, "rows width"],
    counts: Int[Array, " rows"],
    broken: Bool[Array, "rows width"],
    rows: DecodeBatch,
) -> tuple[Int[Array, " rows"], Bool[Array, " rows"], Bool[Array, " rows"]]:
    """End each row after its first stop token, or before its first broken position."""
    stop = leading((tokens[:, :, None] != rows.sampling.stop_tokens[:, None]).all(-1))
    failure = leading(~broken)
    counts = jnp.minimum(counts, stop + 1)
    failed = failure < counts
    counts = jnp.minimum(counts, failure)
    return counts, stop < counts, failed
