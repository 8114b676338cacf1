"""A burst: many rounds in one compiled scan, with no return to the host between them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jspec.decode.proposal import draft_context, propose
from jspec.decode.round import Carry, Round, run_round
from jspec.decode.state import DecodeBatch, PrefillBatch, State, StepFlags
from jspec.drafters import Drafter, Proposal
from jspec.drafters.combined import Bypass, Combined
from jspec.drafters.prediction import PredictionLookup
from jspec.models import Model
from jspec.sampling.sampler import init_state

MAX_ROUNDS = 16


class BurstOutput(NamedTuple):
    rounds: Round
    """Stacked, except for `prompt_logprobs`. Those that did not run are zeros."""
    cursors: Int[Array, " rows"]
    """How far into its prediction each row has come."""


def burst(
    target: Model,
    drafter: Drafter,
    state: State,
    batch: DecodeBatch,
    chunks: PrefillBatch | None,
    rounds: Int[Array, ""],
    *,
    settings: StepFlags,
) -> tuple[State, BurstOutput]:
    """Run up to `rounds` rounds, or until all rows end. With anything in `chunks`, ask for one."""
    drafter, prefills = _wrapped(drafter, settings), chunks is not None and chunks.counts.any()
    step = functools.partial(jax.jit(run_round, static_argnames="flags"), target, drafter)
    (state, batch, _), outputs = _scan_while(
        lambda index, carry: (
            (index < rounds) & target.split.anywhere(carry.batch.active.any() | prefills)
        ),
        functools.partial(step, chunks=chunks, flags=settings),
        _begin(target, state, batch),
    )
    reached = jnp.stack([batch.lengths, batch.max_lengths], axis=1)
    state = state._replace(progress=state.progress.at[batch.slots].set(reached, mode="drop"))
    first = jax.tree.map(lambda rounds: rounds[0], outputs.prompt_logprobs)
    cursors = state.drafter.lookup.cursors[batch.slots]
    return state, BurstOutput(outputs._replace(prompt_logprobs=first), cursors)


def draft(
    target: Model, drafter: Drafter, state: State, batch: DecodeBatch, *, settings: StepFlags
) -> tuple[State, Proposal]:
    """The first step of a round alone. A burst of one round takes it from there."""
    _, batch, held = _begin(target, state, batch)
    context = draft_context(target, state, batch, batch.sampler(held, settings), settings)
    drafts, state = propose(_wrapped(drafter, settings), state, batch, context, settings)
    return state, Proposal(
        drafts.tokens, drafts.lengths, parents=drafts.tree and drafts.tree.parents
    )


def _wrapped(drafter: Drafter, flags: StepFlags) -> Drafter:
    return Combined(PredictionLookup(), drafter) if flags.predictions else Bypass(drafter)


def _begin(target: Model, state: State, batch: DecodeBatch) -> Carry:
    """The host launches a burst before it has read the last, so the device may know better."""
    lengths, limits = state.progress.at[batch.slots].get(mode="fill", fill_value=0).T
    batch = batch._replace(
        lengths=jnp.where(lengths > 0, lengths, batch.lengths),
        max_lengths=jnp.where(lengths > 0, limits, batch.max_lengths),
    )
    where = state.history, batch.slots, batch.lengths
    return Carry(state, batch, init_state(batch.sampling, *where, target.vocab_size))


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
