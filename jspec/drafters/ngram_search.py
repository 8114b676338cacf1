"""The search that every kind of lookup shares: where else does a text's ending occur?"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

NOTHING = -1
"""In place of a token. It matches nothing, not even itself, so no match runs across it."""

Reader = Callable[[Int[Array, "#rows n"]], Int[Array, "#rows n"]]
"""The tokens at some positions of a text, and `NOTHING` outside it."""
Ranking = Callable[[Int[Array, "rows n"], Int[Array, "1 n"]], Int[Array, "rows n"]]
"""From the sizes and places of matches to ranks, which are not negative."""


class Match(NamedTuple):
    """In "a b c a b", the ending matches with size 2 at place 2: the position of what followed."""

    size: Int[Array, " rows"]
    place: Int[Array, " rows"]


def _size(sizes: Int[Array, "rows n"], _: Int[Array, "1 n"]) -> Int[Array, "rows n"]:
    return sizes


def best_match(
    ending: Int[Array, "rows depth"],
    read: Reader,
    length: Int[Array, ""],
    stretch: int,
    rank: Ranking = _size,
) -> Match:
    """The match of the highest rank that some token follows, and among equals the latest.

    The first `length` positions are searched, `stretch` at a time, so that cost follows the text
    and not the room that there is for it.
    """
    rows, depth = ending.shape
    ending = _unmatched(ending)

    def search(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        ranks, places = _ranked(ending, read, index * stretch, stretch, rank)
        top = ranks.max(1)
        place = jnp.where(ranks == top[:, None], places, 0).max(1)
        return jnp.maximum(top, best[0]), jnp.where(top >= best[0], place, best[1])

    none = jnp.full(rows, -1), jnp.zeros(rows, jnp.int32)
    top, place = lax.fori_loop(0, -(-length // stretch), search, none)
    size = leading(read(place[:, None] - 1 - jnp.arange(depth)[None]) == ending[:, ::-1])
    return Match(jnp.where(top < 0, 0, size), place)


def best_matches(
    ending: Int[Array, "rows depth"], read: Reader, length: Int[Array, ""], stretch: int, count: int
) -> tuple[Int[Array, "rows count"], Int[Array, "rows count"]]:
    """The sizes and places of the longest few, and among equals the latest."""
    ending = _unmatched(ending)

    def search(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        found = jnp.broadcast_arrays(*_ranked(ending, read, index * stretch, stretch, _size))
        sizes, places = (jnp.hstack([a[:, ::-1], b]) for a, b in zip(found, best, strict=True))
        sizes, kept = lax.top_k(sizes, count)
        return sizes, jnp.take_along_axis(places, kept, 1)

    none = jnp.zeros((len(ending), count), jnp.int32)
    return lax.fori_loop(0, -(-length // stretch), search, (none, none))


def _unmatched(ending: Int[Array, "rows depth"]) -> Int[Array, "rows depth"]:
    return jnp.where(ending == NOTHING, jnp.iinfo(jnp.int32).min, ending)


def _ranked(
    ending: Int[Array, "rows depth"], read: Reader, start: Array, stretch: int, rank: Ranking
) -> tuple[Int[Array, "rows stretch"], Int[Array, "1 stretch"]]:
    """The rank of the match at each of so many places, or -1 where no token is."""
    (rows, depth), places = ending.shape, start + jnp.arange(stretch)[None]
    text = read(start + jnp.arange(-depth, stretch)[None])
    matching, sizes = jnp.ones((rows, stretch), bool), jnp.zeros((rows, stretch), jnp.int32)
    for back in reversed(range(depth)):
        matching &= text[:, back : back + stretch] == ending[:, back, None]
        sizes += matching
    return jnp.where(text[:, depth:] == NOTHING, -1, rank(sizes, places)), places


def leading(flags: Array) -> Int[Array, " rows"]:
    """How many of each row's flags are true before one is false."""
    width = flags.shape[1]
    return jnp.min(jnp.where(flags, width, jnp.arange(width)[None]), axis=1, initial=width)
