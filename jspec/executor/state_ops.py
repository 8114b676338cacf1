"""The small programs that make the state, and move things into it and within it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from jspec.decode.state import State
from jspec.drafters import Drafter
from jspec.drafters.suffix import Corpus, CorpusUpdate
from jspec.layers import CacheLayout, Recurrence
from jspec.models import Model


def allocate(
    target: Model, drafter: Drafter, _: None, *, layout: CacheLayout, max_length: int
) -> tuple[State, None]:
    history = jnp.zeros((layout.num_slots, max_length), jnp.int32)
    progress = jnp.zeros((layout.num_slots, 3), jnp.int32)
    return State(history, progress, target.init_cache(layout), drafter.init_state(layout)), None


def write_history(
    target: Model,
    drafter: Drafter,
    state: State,
    slot: Int[Array, ""],
    tokens: Int[Array, " max_len"],
) -> tuple[State, None]:
    history = state.history.at[slot].set(tokens, mode="drop")
    return state._replace(
        history=history, progress=state.progress.at[slot].set(0, mode="drop")
    ), None


def copy_slot(
    target: Model, drafter: Drafter, state: State, source: Int[Array, ""], slot: Int[Array, ""]
) -> tuple[State, None]:
    """Give `slot` the recurrent state of `source`."""

    def copied(part: PyTree) -> PyTree:
        if not isinstance(part, Recurrence):
            return part
        return jax.tree.map(lambda held: held.at[slot].set(held[source], mode="drop"), part)

    return jax.tree.map(copied, state, is_leaf=lambda part: isinstance(part, Recurrence)), None


def write_corpus(
    target: Model, drafter: Drafter, state: State, update: CorpusUpdate
) -> tuple[State, None]:
    """The corpus is found by its type, since a lookup beside a drafter keeps it one level down."""
    held = jax.tree.map(
        lambda part: part.updated(update) if isinstance(part, Corpus) else part,
        state.drafter,
        is_leaf=lambda part: isinstance(part, Corpus),
    )
    return state._replace(drafter=held), None
