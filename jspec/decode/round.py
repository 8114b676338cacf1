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
from jspec.errors import SetupError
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


def run_round(
    target: Model, drafter: Drafter, carry: Carry, settings: Settings
) -> tuple[Carry, Round]:
    state, rows, tally = carry
    sampler = Sampler(rows, tally, settings)
    steps = jnp.arange(settings.num_drafts + 1)[None]

    with jax.named_scope("propose"):
        proposal, drafter_state = _propose(target, drafter, state, sampler)
        drafts, drafted, _ = proposal
        assert drafted is not None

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
        committed = replace(block, counts=counts)
        drafter_state = drafter.observe(
            drafter_state,
            Observation(target, rows.slots, committed, tokens, output.hidden, output.taps, True),
        )
        lengths = rows.lengths + counts
        carry = Carry(
            State(history, output.cache, drafter_state),
            rows._replace(
                lengths=lengths, max_lengths=jnp.where(stopped | failed, lengths, rows.max_lengths)
            ),
            None if tally is None else tally.add(tokens, kept),
        )

    logprobs = logprobs_of(tokens, logits) if settings.logprobs and logits is not None else None
    return carry, Round(tokens, counts, drafted, failed, logprobs)


def _propose(
    target: Model, drafter: Drafter, state: State, sampler: Sampler
) -> tuple[Proposal, PyTree]:
    """Ask for drafts, and cut each row's before the first that cannot be used."""
    rows, settings = sampler.rows, sampler.settings
    # The target adds a token of its own, so a row with room for n more can use n - 1 drafts.
    limits = jnp.clip(rows.max_lengths - rows.lengths - 1, 0, settings.num_drafts)
    context = DraftContext(
        target=target,
        num_drafts=settings.num_drafts,
        slots=rows.slots,
        lengths=rows.lengths,
        limits=limits,
        _history=state.history,
        _sampler=sampler,
    )
    (tokens, lengths, probs), drafter_state = drafter.propose(state.drafter, context)

    shape = (len(limits), settings.num_drafts)
    for name, array, expected in (
        ("tokens", tokens, shape),
        ("lengths", lengths, shape[:1]),
        ("probs", probs, (*shape, target.vocab_size)),
    ):
        if array is not None and array.shape != expected:
            raise SetupError(
                f"{type(drafter).__name__}.propose gave {name} of shape {array.shape}. "
                f"Return shape {expected}."
            )

    usable = (tokens >= 0) & (tokens < target.vocab_size)
    if probs is not None:
        probs = probs.astype(jnp.float32)
        usable &= jnp.isfinite(probs.sum(-1))
    if lengths is not None:
        limits = jnp.clip(lengths, 0, limits)
    lengths = jnp.minimum(limits, _first(~usable)).astype(jnp.int32)
    return Proposal(jnp.where(usable, tokens, 0).astype(jnp.int32), lengths, probs), drafter_state


def _judge(
    target: Model, hidden: Float[Array, "rows width embed"], proposal: Proposal, sampler: Sampler
) -> tuple[Verdict, Bool[Array, "rows width"], Float[Array, "rows width vocab"] | None]:
    """The verdict, the positions whose logits are not finite, and the logits if they are used."""
    (drafts, drafted, draft_probs), settings = proposal, sampler.settings
    assert drafted is not None
    if target.split.tensor and not (settings.sampled or settings.adjusted or settings.logprobs):
        choices, finite = target.best_tokens(hidden)
        return accept_matching(choices, drafts, drafted), ~finite, None
    logits = target.logits(hidden)
    # A position that overflowed matters only if it is reached, so acceptance must get past it.
    broken = ~jnp.isfinite(logits).all(-1)
    logits = jnp.where(broken[..., None], 0, logits)
    return sampler.verify(logits, drafts, drafted, draft_probs), broken, logits


def _cut(
    tokens: Int[Array, "rows width"],
    counts: Int[Array, " rows"],
    broken: Bool[Array, "rows width"],
    rows: Rows,
) -> tuple[Int[Array, " rows"], Bool[Array, " rows"], Bool[Array, " rows"]]:
    """End each row after its first stop token, or before its first broken position."""
    stop = _first((tokens[:, :, None] == rows.stop_tokens[:, None]).any(-1))
    failure = _first(broken)
    counts = jnp.minimum(counts, stop + 1)
    failed = failure < counts
    counts = jnp.minimum(counts, failure)
    return counts, stop < counts, failed


def _first(flags: Bool[Array, "rows width"]) -> Int[Array, " rows"]:
    """The index of each row's first true flag, or `width` if it has none."""
    width = flags.shape[1]
    return jnp.min(jnp.where(flags, jnp.arange(width)[None], width), axis=1, initial=width)
