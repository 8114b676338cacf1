"""The small programs that make the state, and move things into it and within it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jspec.decode.state import State
from jspec.decode.tape import Tape, TapeLayout
from jspec.drafters import Drafter
from jspec.drafters.combined import Combined
from jspec.drafters.prediction import MAX_PREDICTED_TOKENS, PredictionLookup, Predictions
from jspec.drafters.suffix import Corpus, CorpusUpdate
from jspec.layers import CacheLayout
from jspec.layers.delta_net import map_recurrences
from jspec.models import Model


def allocate(
    target: Model,
    drafter: Drafter,
    _: None,
    *,
    layout: CacheLayout,
    max_length: int,
    tape: TapeLayout | None = None,
) -> tuple[State, None]:
    history = jnp.zeros((layout.num_slots, max_length), jnp.int32)
    progress = jnp.zeros((layout.num_slots, 2), jnp.int32)
    drafter = Combined(PredictionLookup(min(max_length, MAX_PREDICTED_TOKENS)), drafter)
    caches = target.init_cache(layout), drafter.init_state(layout)
    return State(history, progress, *caches, tape and Tape.empty(tape)), None


class NewSequence(NamedTuple):
    slot: Int[Array, ""]
    tokens: Int[Array, " max_len"]
    prompt_length: Int[Array, ""]
    prediction: Int[Array, " max_predicted"]
    prediction_length: Int[Array, ""]
    cursor: Int[Array, ""]


def write_sequence(
    target: Model, drafter: Drafter, state: State, new: NewSequence
) -> tuple[State, None]:
    def put(held: Array, value: Array | int) -> Array:
        return held.at[new.slot].set(value, mode="drop")

    held: Predictions = state.drafter.lookup
    predictions = held._replace(
        tokens=put(held.tokens, new.prediction),
        lengths=put(held.lengths, new.prediction_length),
        cursors=put(held.cursors, new.cursor),
        prompt_lengths=put(held.prompt_lengths, new.prompt_length),
    )
    return state._replace(
        history=put(state.history, new.tokens),
        progress=put(state.progress, 0),
        drafter=state.drafter._replace(lookup=predictions),
    ), None


def copy_slot(
    target: Model, drafter: Drafter, state: State, source: Int[Array, ""], slot: Int[Array, ""]
) -> tuple[State, None]:
    """Give `slot` the recurrent state of `source`."""

    def copied(held: Array) -> Array:
        return held.at[slot].set(held[source], mode="drop")

    return map_recurrences(lambda part: jax.tree.map(copied, part), state), None


def write_corpus(
    target: Model, drafter: Drafter, state: State, update: CorpusUpdate
) -> tuple[State, None]:
    """The corpus is found by its type, since each drafter that wraps another adds a level."""
    held = jax.tree.map(
        lambda part: part.updated(update) if isinstance(part, Corpus) else part,
        state.drafter,
        is_leaf=lambda part: isinstance(part, Corpus),
    )
    return state._replace(drafter=held), None
