"""A burst: many rounds in one compiled scan, with no return to the host between them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jspec.decode.round import Carry, Round, draft_context, propose, run_round
from jspec.decode.state import DecodeBatch, Drafts, State, StepFlags
from jspec.drafters import Drafter
from jspec.models import Model
from jspec.sampling.sampler import init_state

MAX_ROUNDS = 16


def burst(
    target: Model,
    drafter: Drafter,
    state: State,
    rows: DecodeBatch,
    rounds: Int[Array, ""],
    *,
    settings: StepFlags,
) -> tuple[State, Round]:
    """Run up to `rounds` rounds, or until all rows end. The outputs of the rest are zeros."""
    rows = _resumed(rows, state.progress)
    step = functools.partial(jax.jit(run_round, static_argnames="settings"), target, drafter)

    (state, rows, _), outputs = _scan_while(
        lambda index, carry: (index < rounds) & target.split.anywhere(carry.rows.active.any()),
        functools.partial(step, settings=settings),
        _begin(target, state, rows),
    )
    cursors = rows.predictions.cursors if rows.predictions else jnp.full_like(rows.lengths, -1)
    reached = jnp.stack([rows.lengths, rows.max_lengths, cursors], axis=1)
    return state._replace(progress=state.progress.at[rows.slots].set(reached, mode="drop")), outputs


def draft(
    target: Model, drafter: Drafter, state: State, rows: DecodeBatch, *, settings: StepFlags
) -> tuple[State, Drafts]:
    """The first step of a round alone. A burst of one round takes it from there."""
    _, context = draft_context(target, _begin(target, state, rows), settings)
    (tokens, lengths, _), drafter_state, replaced, _ = propose(
        drafter, state.drafter, rows, context
    )
    assert lengths is not None
    return state._replace(drafter=drafter_state), Drafts(tokens, lengths, replaced)


def _begin(target: Model, state: State, rows: DecodeBatch) -> Carry:
    where = state.history, rows.slots, rows.lengths
    return Carry(state, rows, init_state(rows.sampling, *where, target.vocab_size))


def _scan_while(
    wanted: Callable[[Array, Carry], Array],
    step: Callable[[Carry], tuple[Carry, Round]],
    carry: Carry,
) -> tuple[Carry, Round]:
    """A scan of `MAX_ROUNDS` steps that can end early.

    `lax.scan` would need a `cond` in each step, whose idle branch copies every cache on a GPU mesh.
    """

    def body(loop: tuple[Array, Carry, Round]) -> tuple[Array, Carry, Round]:
        index, carry, outputs = loop
        carry, output = step(carry)
        return index + 1, carry, jax.tree.map(lambda all, x: all.at[index].set(x), outputs, output)

    _, output = jax.eval_shape(step, carry)
    outputs = jax.tree.map(lambda x: jnp.zeros((MAX_ROUNDS, *x.shape), x.dtype), output)
    return lax.while_loop(lambda loop: wanted(*loop[:2]), body, (jnp.int32(0), carry, outputs))[1:]


def _resumed(rows: DecodeBatch, progress: Int[Array, "slots 3"]) -> DecodeBatch:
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
