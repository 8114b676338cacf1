"""One round: propose, score, accept, commit. Plain decoding is a round with no drafts."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jspec.decode.logprobs import Logprobs, logprobs_of
from jspec.decode.penalties import Tally
from jspec.decode.sampler import Sampler
from jspec.decode.state import Rows, Settings, State, read_history
from jspec.drafters import DraftContext, Drafter, Observation, Proposal
from jspec.drafters.base import ask
from jspec.drafters.matching import leading
from jspec.drafters.none import NoDrafter
from jspec.drafters.prediction import advance, align
from jspec.drafters.takeover import observe_beside, propose_beside
from jspec.models import Model
from pallas_kernels import Verdict, accept_matching


class Carry(NamedTuple):
    """Everything that a round changes."""

    state: State
    rows: Rows
    tally: Tally | None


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
    target: Model, drafter: Drafter, carry: Carry, settings: Settings
) -> tuple[Carry, Round]:
    state, rows, tally = carry
    sampler, predictions = Sampler(rows, tally, settings), rows.predictions
    steps, resting = jnp.arange(settings.num_drafts + 1)[None], not settings.num_drafts

    with jax.named_scope("propose"):
        context = draft_context(target, state, sampler)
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
        (accepted, own_token), broken, logits = _judge(target, output.hidden, proposal, sampler)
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
        elif not (resting and settings.lagging):
            drafter_state = drafter.observe(drafter_state, seen)
        lengths = rows.lengths + counts
        carry = Carry(
            state._replace(history=history, cache=output.cache, drafter=drafter_state),
            rows._replace(
                lengths=lengths,
                max_lengths=jnp.where(stopped | failed, lengths, rows.max_lengths),
                predictions=predictions,
            ),
            None if tally is None else tally.add(tokens, kept),
        )

    logprobs = logprobs_of(tokens, logits) if settings.logprobs and logits is not None else None
    cursors = None if predictions is None else predictions.cursors
    return carry, Round(tokens, counts, drafted, failed, logprobs, cursors)


def propose(
    drafter: Drafter, state: PyTree, rows: Rows, context: DraftContext
) -> tuple[Proposal, PyTree, Bool[Array, " rows"], PyTree]:
    """Also the rows drafted from their predictions, and where those were found to match."""
    match = None
    if rows.predictions is not None:
        match, predicted, sure = align(rows.predictions, context)
    if rows.guidance and (given := rows.guidance.drafts):
        return Proposal(given.tokens, given.lengths), state, given.replaced, match
    if rows.predictions is None:
        proposal, state = ask(drafter if context.num_drafts else NoDrafter(), state, context)
        replaced = jnp.zeros_like(rows.active)
    else:
        proposal, state, replaced = propose_beside(drafter, state, context, predicted, sure)
    return _usable(proposal, context), state, replaced, match


def draft_context(target: Model, state: State, sampler: Sampler) -> DraftContext:
    rows, settings = sampler.rows, sampler.settings
    most = settings.num_drafts * rows.speculating
    return DraftContext(
        target=target,
        num_drafts=settings.num_drafts,
        slots=rows.slots,
        lengths=rows.lengths,
        # The target adds a token of its own, so a row with room for n more can use n - 1 drafts.
        limits=jnp.clip(rows.max_lengths - rows.lengths - 1, 0, most),
        _history=state.history,
        _sampler=sampler,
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


def _judge(
    target: Model, hidden: Float[Array, "rows width embed"], proposal: Proposal, sampler: Sampler
) -> tuple[Verdict, Bool[Array, "rows width"], Float[Array, "rows width vocab"] | None]:
    """The verdict, the positions whose logits are not finite, and the logits if they are used."""
    (drafts, drafted, draft_probs), settings = proposal, sampler.settings
    assert drafted is not None
    shaped = settings.sampled or settings.adjusted or settings.mask_words
    if target.split.tensor and not (shaped or settings.logprobs):
        choices, finite = target.best_tokens(hidden)
        return accept_matching(choices, drafts, drafted), ~finite, None
    logits = target.logits(hidden)
    # A position that overflowed matters only if it is reached, so acceptance must get past it.
    broken = ~jnp.isfinite(logits).all(-1)
    logits = jnp.where(broken[..., None], 0, logits)
    return sampler.verify(logits, drafts, drafted, draft_probs), broken, logits


def _forced(mean: float, lengths: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """Whole numbers with that mean, as random as the lengths that they are drawn from."""
    keys = jax.vmap(jax.random.key)(lengths)
    return int(mean) + (jax.vmap(jax.random.uniform)(keys) < mean % 1)


def _cut(
    tokens: Int[Array, "rows width"],
    counts: Int[Array, " rows"],
    broken: Bool[Array, "rows width"],
    rows: Rows,
) -> tuple[Int[Array, " rows"], Bool[Array, " rows"], Bool[Array, " rows"]]:
    """End each row after its first stop token, or before its first broken position."""
    stop = leading((tokens[:, :, None] != rows.stop_tokens[:, None]).all(-1))
    failure = leading(~broken)
    counts = jnp.minimum(counts, stop + 1)
    failed = failure < counts
    counts = jnp.minimum(counts, failure)
    return counts, stop < counts, failed
