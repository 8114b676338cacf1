"""One round: propose, score, accept, commit. Plain decoding is a round with no drafts."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from jspec.decode.prefill import Scores, commit_chunks, score
from jspec.decode.proposal import Drafts, draft_context, propose
from jspec.decode.state import DecodeBatch, PrefillBatch, State, StepFlags
from jspec.decode.synthetic import force_acceptance
from jspec.drafters import DraftContext, Drafter, Observation
from jspec.drafters.ngram_search import leading
from jspec.models import Model
from jspec.sampling.logprobs import Logprobs
from jspec.sampling.sampler import Judgement
from jspec.sampling.tree import Tree, pick


class Carry(NamedTuple):
    """Everything that a round changes."""

    state: State
    batch: DecodeBatch
    sampler: PyTree


class TreeReport(NamedTuple):
    """A round's tree, and how it fared."""

    tokens: Int[Array, "*rounds rows nodes"]
    parents: Int[Array, "*rounds rows nodes"]
    sizes: Int[Array, "*rounds rows"]
    path: Int[Array, "*rounds rows depth"]
    """It begins with the nodes that were accepted."""
    trunk_drafted: Int[Array, "*rounds rows"]
    """The length of the chain that would have been drafted instead, as far as the tree holds it."""
    trunk_accepted: Int[Array, "*rounds rows"]

    @classmethod
    def of(cls, tree: Tree, path: Int[Array, "rows 1+depth"]) -> Self:
        nodes, trunk = path[:, 1:] - 1, tree.trunk
        accepted = ((jnp.diff(path) > 0) & pick(trunk, nodes)).sum(1)
        return cls(tree.tokens, tree.parents, tree.sizes, nodes, trunk.sum(1), accepted)


class Round(NamedTuple):
    """What a round tells the host."""

    tokens: Int[Array, "*rounds rows drafts+1"]
    counts: Int[Array, "*rounds rows"]
    """How many of `tokens` were committed."""
    drafted: Int[Array, "*rounds rows"]
    """How many drafts could have been accepted: a chain's length, or a tree's depth."""
    failed: Bool[Array, "*rounds rows"]
    """The target's logits for the next token were not finite."""
    logprobs: Logprobs | None = None
    prompt_logprobs: Logprobs | None = None
    """Of the token after each position of the chunks, if the round had any."""
    tree: TreeReport | None = None


def run_round(
    target: Model, drafter: Drafter, carry: Carry, chunks: PrefillBatch | None, flags: StepFlags
) -> tuple[Carry, Round]:
    state, batch, _ = carry
    sampler = batch.sampler(carry.sampler, flags)
    context = draft_context(target, state, batch, sampler, flags)

    with jax.named_scope("propose"):
        drafts, state = propose(drafter, state, batch, context, flags)

    with jax.named_scope("score"):
        scores = score(target, drafter.taps, state, drafts.block(context, batch.active), chunks)

    with jax.named_scope("accept"):
        judgement = sampler.judge(target, scores.output.hidden, *drafts)
        judgement = force_acceptance(judgement, drafts.lengths, batch.lengths, flags.forced_length)
        result, ended = _accepted(drafts, judgement, batch)

    with jax.named_scope("commit"):
        kept = jnp.arange(flags.num_drafts + 1)[None] < result.counts[:, None]
        sampler_state, logprobs = sampler.commit(judgement, result.tokens, kept)
        scores = scores.kept(target, result.counts, judgement.path)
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
    drafts: Drafts,
    judgement: Judgement,
    batch: DecodeBatch,
) -> tuple[Round, Bool[Array, " rows"]]:
    """Each row's new tokens, and whether it ends: after a stop token, or before a NaN."""
    tokens = judgement.tokens(drafts.tokens)
    stop = leading((tokens[:, :, None] != batch.sampling.stop_tokens[:, None]).all(-1))
    failure = leading(~judgement.broken)
    wanted = jnp.where(batch.active, jnp.minimum(judgement.accepted, stop) + 1, 0)
    counts, failed = jnp.minimum(wanted, failure), failure < wanted
    result = Round(tokens, counts, drafts.lengths, failed)
    if drafts.tree and judgement.path is not None:
        report = TreeReport.of(drafts.tree, judgement.path)
        result = result._replace(drafted=drafts.tree.depths.max(1), tree=report)
    return result, failed | (stop < counts)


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
    assert block.slots is not None
    seen = Observation(
        context.target,
        block.slots,
        block,
        result.tokens,
        hidden,
        taps,
        flags.num_drafts > 0,
        previous,
        flags.num_nodes > 0,
    )
    return state.observed(drafter, seen)
