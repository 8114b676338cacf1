"""Predicted output: draft from a text that the answer is expected to resemble.

Each row has a cursor: how far into its prediction the output is known to have come. Drafts follow
the best match of the output's ending, where a longer match is better and one far from the cursor
is worse. So one token re-aligns a small edit, and of several repeats the nearest wins:

    prediction   a b c d a b c e a b c f
    output       a b c d a X c              the cursor is at the second b, and e is drafted
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jspec.drafters.base import DraftContext, Observation, Proposal, read_history
from jspec.drafters.combined import Lookup
from jspec.drafters.ngram_search import NOTHING, Match, best_match, leading
from jspec.layers import CacheLayout

MAX_PREDICTED_TOKENS = 32768
_DEPTH = 24
_STRETCH = 1024
_BEGINNING = -2  # Fills what precedes the output and the prediction, so that their starts match.
_TOKEN_BITS = 4  # One more matching token makes up for 16 times the distance.
_SURE_BITS = 8  # Two tokens at the cursor, three within 15 of it, four within 255.
_BACKWARDS = 4  # Edits seldom go back, so distance behind the cursor counts this many times.
_FARTHEST = _BACKWARDS * MAX_PREDICTED_TOKENS


class Predictions(NamedTuple):
    """What each sequence's output is expected to resemble. One with none has a length of zero."""

    tokens: Int[Array, "slots width"]
    lengths: Int[Array, " slots"]
    cursors: Int[Array, " slots"]
    """How far into its prediction each output has come."""
    prompt_lengths: Int[Array, " slots"]
    match: Match
    """Where each sequence's last drafts came from."""

    def read(self, slots: Int[Array, " rows"], positions: Int[Array, "#rows n"]) -> Array:
        tokens = read_history(self.tokens, slots, positions)
        tokens = jnp.where(positions < self.lengths[slots, None], tokens, NOTHING)
        return jnp.where(positions < 0, _BEGINNING, tokens)


class PredictionLookup(Lookup):
    """`max_length` is that of the longest prediction. Only `init_state` needs it."""

    def __init__(self, max_length: int = 0) -> None:
        self.max_length = max_length

    def init_state(self, layout: CacheLayout) -> Predictions:
        tokens = jnp.zeros((layout.num_slots, self.max_length), jnp.int32)
        lengths, cursors, prompt_lengths, *match = jnp.zeros((5, layout.num_slots), jnp.int32)
        return Predictions(tokens, lengths, cursors, prompt_lengths, Match(*match))

    def offer(
        self, state: Predictions, context: DraftContext
    ) -> tuple[Proposal, Bool[Array, " rows"], Predictions]:
        """With no match at all, a first stray token is taken to replace the one at the cursor.

        After more of them, drafts start at the cursor, in case an insertion has just ended.
        """
        slots = context.slots
        cursors, read = state.cursors[slots, None], functools.partial(state.read, slots)

        def distance(places: Array) -> Array:
            return jnp.maximum(places - cursors, _BACKWARDS * (cursors - places))

        def evidence(sizes: Array, places: Array) -> Array:
            return _TOKEN_BITS * sizes - (32 - lax.clz(distance(places)))

        def rank(sizes: Array, places: Array) -> Array:
            level = jnp.where(sizes > 0, evidence(sizes, places) + 32, 0)
            return (level + 1) * _FARTHEST - distance(places)

        positions = context.lengths[:, None] + jnp.arange(-_DEPTH, 0)[None]
        in_output = positions >= state.prompt_lengths[slots, None]
        ending = jnp.where(in_output, context.tokens(positions), _BEGINNING)
        longest = state.lengths.at[slots].get(mode="fill", fill_value=0).max()
        size, place = best_match(ending, read, longest, min(_STRETCH, state.tokens.shape[1]), rank)
        place += (size == 0) & (ending[:, -2] == read(cursors - 1)[:, 0])
        tokens = read(place[:, None] + jnp.arange(context.num_drafts)[None])
        sure = evidence(size[:, None], place[:, None])[:, 0] >= _SURE_BITS
        match = jax.tree.map(
            lambda held, new: held.at[slots].set(new, mode="drop"), state.match, Match(size, place)
        )
        return Proposal(tokens, leading(tokens >= 0)), sure, state._replace(match=match)

    def observe(self, state: Predictions, seen: Observation) -> Predictions:
        """Move each cursor to where its match now ends.

        A cursor crosses a gap only for a match that is longer than the gap, or as long as any can
        be. An inserted line that occurs elsewhere too is thus drafted from there, without losing
        the place.
        """
        if not seen.proposed:
            return state
        slots, steps = seen.slots, jnp.arange(seen.next_tokens.shape[1])[None]
        size, place, cursors = (held[slots] for held in (*state.match, state.cursors))
        agrees = seen.next_tokens == state.read(slots, place[:, None] + steps)
        start, end = place - size, place + leading(seen.block.real & agrees)
        gap = jnp.maximum(start - cursors, cursors - end)
        cursors = jnp.where(end - start > jnp.minimum(gap, _DEPTH - 1), end, cursors)
        return state._replace(cursors=state.cursors.at[slots].set(cursors, mode="drop"))
