"""A burst: many rounds in one compiled scan, with no return to the host between them."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jspec.decode.penalties import Tally
from jspec.decode.round import Carry, Round, draft_context, propose, run_round
from jspec.decode.sampler import Sampler
from jspec.decode.state import Drafts, Rows, Settings, State
from jspec.drafters import Drafter
from jspec.models import Model

MAX_ROUNDS = 16


def burst(
    target: Model,
    drafter: Drafter,
    state: State,
    rows: Rows,
    rounds: Int[Array, ""],
    *,
    settings: Settings,
) -> tuple[State, Round]:
    """Run up to `rounds` rounds. The scan's other steps, and those after all rows end, are idle."""
    rows = _resumed(rows, state.progress)
    tally = Tally.of(state.history, rows, target.vocab_size) if settings.adjusted else None
    carry = Carry(state, rows, tally)
    work = functools.partial(jax.jit(run_round, static_argnames="settings"), settings=settings)
    _, outputs = jax.eval_shape(work, target, drafter, carry)

    def idle(carry: Carry) -> tuple[Carry, Round]:
        return carry, jax.tree.map(jnp.zeros_like, outputs)

    def step(carry: Carry, index: Array) -> tuple[Carry, Round]:
        wanted = (index < rounds) & target.split.anywhere(carry.rows.active.any())
        return lax.cond(wanted, functools.partial(work, target, drafter), idle, carry)

    (state, rows, _), outputs = lax.scan(step, carry, jnp.arange(MAX_ROUNDS))
    cursors = rows.predictions.cursors if rows.predictions else jnp.full_like(rows.lengths, -1)
    reached = jnp.stack([rows.lengths, rows.max_lengths, cursors], axis=1)
    return state._replace(progress=state.progress.at[rows.slots].set(reached, mode="drop")), outputs


def draft(
    target: Model, drafter: Drafter, state: State, rows: Rows, *, settings: Settings
) -> tuple[State, Drafts]:
    """The first step of a round alone. A burst of one round takes it from there."""
    tally = Tally.of(state.history, rows, target.vocab_size) if settings.adjusted else None
    context = draft_context(target, state, Sampler(rows, tally, settings))
    (tokens, lengths, _), drafter_state, replaced, _ = propose(drafter, state.drafter, context)
    assert lengths is not None
    return state._replace(drafter=drafter_state), Drafts(tokens, lengths, replaced)


def _resumed(rows: Rows, progress: Int[Array, "slots 3"]) -> Rows:
    """The host launches a burst before it has read the last, so the device may know better."""
    lengths, limits, cursors = progress.at[rows.slots].get(mode="fill", fill_value=0).T
    known = lengths > 0
    if predictions := rows.predictions:
        cursors = jnp.where(known & (cursors >= 0), cursors, predictions.cursors)
        predictions = predictions._replace(cursors=cursors)
    return rows._replace(
        lengths=jnp.where(known, lengths, rows.lengths),
        max_lengths=jnp.where(known, limits, rows.max_lengths),
        predictions=predictions,
    )
