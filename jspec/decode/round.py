"""One round: propose, score, accept, commit. Plain decoding is a round with no drafts."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from jspec.decode.prefill import Scores, commit_chunks, score
from jspec.decode.proposal import draft_context, propose
from jspec.decode.state import DecodeBatch, PrefillBatch, State, StepFlags
from jspec.decode.synthetic import force_acceptance
from jspec.drafters import DraftContext, Drafter, Observation
from jspec.drafters.ngram_search import leading
from jspec.models import Model
from jspec.sampling.logprobs import Logprobs
from jspec.sampling.sampler import Judgement


class Carry(NamedTuple):
    """Everything that a round changes."""

    state: State
    batch: DecodeBatch
    sampler: PyTree


class Round(NamedTuple):
    """What a round tells the host."""

    tokens: Int[Array, "*rounds rows drafts+1"]
    counts: Int[Array, "*rounds rows"]
    """How many of `tokens` were committed."""
    drafted: Int[Array, "*rounds rows"]
    failed: Bool[Array, "*rounds rows"]
    """The target's logits for the next token were not finite."""
    logprobs: Logprobs | None = None
    prompt_logprobs: Logprobs | None = None
    """Of the token after each position of the chunks, if the round had any."""


def run_round(
    target: Model, drafter: Drafter, carry: Carry, chunks: PrefillBatch | None, flags: StepFlags
) -> tuple[Carry, Round]:
    state, batch, _ = carry
    sampler = batch.sampler(carry.sampler, flags)
    context = draft_context(target, state, batch, sampler, flags)

    with jax.named_scope("propose"):
        (drafts, drafted, probs), state = propose(drafter, state, batch, context, flags)

    with jax.named_scope("score"):
        tokens = jnp.concatenate([context.last_tokens(1).clip(0), drafts], axis=1)
        block = context.block(tokens, batch.lengths - 1, jnp.where(batch.active, drafted + 1, 0))
        scores = score(target, drafter.taps, state, block, chunks)

    with jax.named_scope("accept"):
        judgement = sampler.judge(target, scores.output.hidden, drafts, drafted, probs)
        judgement = force_acceptance(judgement, drafted, batch.lengths, flags.forced_length)
        result, ended = _accepted(drafts, drafted, judgement, batch)

    with jax.named_scope("commit"):
        kept = jnp.arange(tokens.shape[1])[None] < result.counts[:, None]
        sampler_state, logprobs = sampler.commit(judgement, result.tokens, kept)
        state, prompt_logprobs = _committed(drafter, state, context, scores, result, flags), None
        if chunks and scores.prefilled:
            state, prompt_logprobs = commit_chunks(
                target, drafter, state, chunks, scores.prefilled, flags
            )
        lengths = batch.lengths + result.counts
        max_lengths = jnp.where(ended, lengths, batch.max_lengths)
        batch = batch._replace(lengths=lengths, max_lengths=max_lengths, paused=batch.one_token)

    result = result._replace(logprobs=logprobs, prompt_logprobs=prompt_logprobs)
    return Carry(state, batch, sampler_state), result


def _accepted(
    drafts: Int[Array, "rows drafts"],
    drafted: Int[Array, " rows"],
    judgement: Judgement,
    batch: DecodeBatch,
) -> tuple[Round, Bool[Array, " rows"]]:
    """Each row's new tokens, and whether it ends: after a stop token, or before a NaN."""
    stays = jnp.arange(drafts.shape[1] + 1)[None] < judgement.accepted[:, None]
    tokens = jnp.where(stays, jnp.pad(drafts, ((0, 0), (0, 1))), judgement.token[:, None])
    stop = leading((tokens[:, :, None] != batch.sampling.stop_tokens[:, None]).all(-1))
    failure = leading(~judgement.broken)
    wanted = jnp.where(batch.active, jnp.minimum(judgement.accepted, stop) + 1, 0)
    counts, failed = jnp.minimum(wanted, failure), failure < wanted
    return Round(tokens, counts, drafted, failed), failed | (stop < counts)


def _committed(
    drafter: Drafter,
    state: State,
    context: DraftContext,
    scores: Scores,
    result: Round,
    flags: StepFlags,
) -> State:
    """With the new tokens in the history, the target's new cache, and the drafter told of both."""
    (block, (hidden, taps, cache), _), steps = scores, jnp.arange(flags.num_drafts + 1)[None]
    kept = steps < result.counts[:, None]
    positions = jnp.where(kept, context.lengths[:, None] + steps, context.max_length)
    previous = context.last_tokens(2)[:, 0]
    history = state.history.at[context.slots[:, None], positions].set(result.tokens, mode="drop")
    state = state._replace(history=history, cache=cache)
    if flags.deferred_prefill and not flags.num_drafts:
        return state
    block, proposed = replace(block, counts=block.counts.clip(max=result.counts)), flags.num_drafts
    assert block.slots is not None
    seen = Observation(
        context.target, block.slots, block, result.tokens, hidden, taps, proposed > 0, previous
    )
    return state._replace(drafter=drafter.observe(state.drafter, seen))
