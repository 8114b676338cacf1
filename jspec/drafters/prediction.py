"""Predicted output: draft from a text that the answer is expected to resemble.

Each row has a cursor: how far into its prediction the output is known to have come. Drafts follow
the best match of the output's ending, where a longer match is better and one far from the cursor
is worse. So one token re-aligns a small edit, and of several repeats the nearest wins:

    prediction   a b c d a b c e a b c f
    output       a b c d a X c              the cursor is at the second b, and e is drafted
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jspec.drafters.base import DraftContext, Proposal
from jspec.drafters.ngram_search import NOTHING, Match, best_match, leading

MAX_PREDICTED_TOKENS = 32768
_DEPTH = 24
_STRETCH = 1024
_BEGINNING = -2  # Fills what precedes the output and the prediction, so that their starts match.
_TOKEN_BITS = 4  # One more matching token makes up for 16 times the distance.
_SURE_BITS = 8  # Two tokens at the cursor, three within 15 of it, four within 255.
_BACKWARDS = 4  # Edits seldom go back, so distance behind the cursor counts this many times.
_FARTHEST = _BACKWARDS * MAX_PREDICTED_TOKENS


class Predictions(NamedTuple):
    """What each row's output is expected to resemble. A row with none has a length of zero."""

    tokens: Int[Array, "rows width"]
    lengths: Int[Array, " rows"]
    cursors: Int[Array, " rows"]
    """How far into its prediction each output has come."""
    prompt_lengths: Int[Array, " rows"]


class Alignment(NamedTuple):
    match: Match
    proposal: Proposal
    sure: Bool[Array, " rows"]
    """The match is good enough to be preferred to a drafter."""


def align(predictions: Predictions, context: DraftContext) -> Alignment:
    """With no match at all, a first stray token is taken to replace the one at the cursor.

    After more of them, drafts start at the cursor, in case an insertion has just ended.
    """
    cursors = predictions.cursors[:, None]

    def distance(places: Array) -> Array:
        return jnp.maximum(places - cursors, _BACKWARDS * (cursors - places))

    def evidence(sizes: Array, places: Array) -> Array:
        return _TOKEN_BITS * sizes - (32 - lax.clz(distance(places)))

    def rank(sizes: Array, places: Array) -> Array:
        level = jnp.where(sizes > 0, evidence(sizes, places) + 32, 0)
        return (level + 1) * _FARTHEST - distance(places)

    positions = context.lengths[:, None] + jnp.arange(-_DEPTH, 0)[None]
    in_output = positions >= predictions.prompt_lengths[:, None]
    ending = jnp.where(in_output, context.tokens(positions), _BEGINNING)
    size, place = best_match(
        ending,
        lambda positions: _read(predictions, positions),
        predictions.lengths.max(),
        min(_STRETCH, predictions.tokens.shape[1]),
        rank,
    )
    place += (size == 0) & (ending[:, -2] == _read(predictions, cursors - 1)[:, 0])
    tokens = _read(predictions, place[:, None] + jnp.arange(context.num_drafts)[None])
    sure = evidence(size[:, None], place[:, None])[:, 0] >= _SURE_BITS
    return Alignment(Match(size, place), Proposal(tokens, leading(tokens >= 0)), sure)


def advance(
    predictions: Predictions,
    match: Match,
    tokens: Int[Array, "rows width"],
    kept: Bool[Array, "rows width"],
) -> Predictions:
    """Move each cursor to where `match` ends, now that the `kept` tokens are committed.

    A cursor crosses a gap only for a match that is longer than the gap, or as long as any can be.
    An inserted line that occurs elsewhere too is thus drafted from there, without losing the place.
    """
    expected = _read(predictions, match.place[:, None] + jnp.arange(tokens.shape[1])[None])
    start, end = match.place - match.size, match.place + leading(kept & (tokens == expected))
    gap = jnp.maximum(start - predictions.cursors, predictions.cursors - end)
    moves = end - start > jnp.minimum(gap, _DEPTH - 1)
    return predictions._replace(cursors=jnp.where(moves, end, predictions.cursors))


def _read(predictions: Predictions, positions: Int[Array, "#rows n"]) -> Int[Array, "rows n"]:
    rows, width = predictions.tokens.shape
    tokens = predictions.tokens[jnp.arange(rows)[:, None], jnp.clip(positions, 0, width - 1)]
    tokens = jnp.where(positions < predictions.lengths[:, None], tokens, NOTHING)
    return jnp.where(positions < 0, _BEGINNING, tokens)
