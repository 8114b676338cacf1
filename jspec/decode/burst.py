"""A burst: many rounds in one compiled scan, with no return to the host between them."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jspec.decode.penalties import Tally
from jspec.decode.round import Carry, Round, run_round
from jspec.decode.state import Rows, Settings, State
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
    tally = Tally.of(state.history, rows, target.vocab_size) if settings.adjusted else None
    carry = Carry(state, rows, tally)
    work = functools.partial(jax.jit(run_round, static_argnames="settings"), settings=settings)
    _, outputs = jax.eval_shape(work, target, drafter, carry)

    def idle(carry: Carry) -> tuple[Carry, Round]:
        return carry, jax.tree.map(jnp.zeros_like, outputs)

    def step(carry: Carry, index: Array) -> tuple[Carry, Round]:
        wanted = (index < rounds) & target.split.anywhere(carry.rows.active.any())
        return lax.cond(wanted, functools.partial(work, target, drafter), idle, carry)

    carry, outputs = lax.scan(step, carry, jnp.arange(MAX_ROUNDS))
    return carry.state, outputs
