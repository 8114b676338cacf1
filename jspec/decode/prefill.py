"""Prefill: run the target and the drafter over tokens that are already known.

Prompts are cut into pieces of one fixed width, a piece to a row. Attention caches every row before
it attends, and recurrent layers pass their state from row to row. Pieces of one prompt can
therefore share a pass, and prompts of any lengths pack tightly.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jspec.decode.state import State, StepFlags
from jspec.drafters import Drafter, Observation
from jspec.drafters.base import read_history
from jspec.layers import Block
from jspec.models import Model
from jspec.sampling.logprobs import Logprobs, logprobs_of


class PrefillBatch(NamedTuple):
    slots: Int[Array, " rows"]
    starts: Int[Array, " rows"]
    counts: Int[Array, " rows"]
    page_table: Int[Array, "rows max_pages"]
    window_table: Int[Array, "rows max_pages"] | None


def prefill(
    target: Model,
    drafter: Drafter,
    state: State,
    pieces: PrefillBatch,
    *,
    width: int,
    settings: StepFlags,
) -> tuple[State, Logprobs | None]:
    """Cache the pieces. The log-probabilities, if asked for, are of each position's next token."""
    block, next_tokens = _read(state, pieces, width, settings)
    output = target(block, state.cache, drafter.taps, overlap=True)
    state = state._replace(cache=output.cache)
    if not settings.deferred_prefill:
        seen = Observation(
            target, pieces.slots, block, next_tokens, output.hidden, output.taps, False
        )
        state = state._replace(drafter=drafter.observe(state.drafter, seen))
    if not settings.sampling.logprobs:
        return state, None
    # Row by row, since logits for a whole pass could outgrow the weights.
    return state, lax.map(
        lambda row: logprobs_of(row[0], target.logits(row[1])), (next_tokens, output.hidden)
    )


def catch_up(
    target: Model,
    drafter: Drafter,
    state: State,
    pieces: PrefillBatch,
    *,
    width: int,
    settings: StepFlags,
) -> tuple[State, None]:
    """Show the pieces to a drafter that reads none of the target's states."""
    block, next_tokens = _read(state, pieces, width, settings)
    unread = jnp.zeros((*next_tokens.shape, target.hidden_size))
    seen = Observation(target, pieces.slots, block, next_tokens, unread, (), False)
    return state._replace(drafter=drafter.observe(state.drafter, seen)), None


def _read(
    state: State, pieces: PrefillBatch, width: int, settings: StepFlags
) -> tuple[Block, Int[Array, "rows width"]]:
    """The pieces' tokens, and the token after each."""
    positions = pieces.starts[:, None] + jnp.arange(width + 1)[None]
    known = read_history(state.history, pieces.slots, positions)
    return Block(known[:, :-1], kernels=settings.kernels, **pieces._asdict()), known[:, 1:]
