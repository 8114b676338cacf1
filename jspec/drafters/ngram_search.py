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


def best_match(
    ending: Int[Array, "rows depth"],
    read: Reader,
    length: Int[Array, ""],
    stretch: int,
    rank: Ranking = lambda sizes, _: sizes,
) -> Match:
    """The match of the highest rank that some token follows, and among equals the latest.

    The first `length` positions are searched, `stretch` at a time, so that cost follows the text
    and not the room that there is for it.
    """
    rows, depth = ending.shape
    ending = jnp.where(ending == NOTHING, jnp.iinfo(jnp.int32).min, ending)

    def search(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        places = index * stretch + jnp.arange(stretch)[None]
        text = read(index * stretch + jnp.arange(-depth, stretch)[None])
        matching, sizes = jnp.ones((rows, stretch), bool), jnp.zeros((rows, stretch), jnp.int32)
        for back in reversed(range(depth)):
            matching &= text[:, back : back + stretch] == ending[:, back, None]
            sizes += matching
        ranks = jnp.where(text[:, depth:] == NOTHING, -1, rank(sizes, places))
        top = ranks.max(1)
        place = jnp.where(ranks == top[:, None], places, 0).max(1)
        return jnp.maximum(top, best[0]), jnp.where(top >= best[0], place, best[1])

    none = jnp.full(rows, -1), jnp.zeros(rows, jnp.int32)
    top, place = lax.fori_loop(0, -(-length // stretch), search, none)
    size = leading(read(place[:, None] - 1 - jnp.arange(depth)[None]) == ending[:, ::-1])
    return Match(jnp.where(top < 0, 0, size), place)


def leading(flags: Array) -> Int[Array, " rows"]:
    """How many of each row's flags are true before one is false."""
    width = flags.shape[1]
    return jnp.min(jnp.where(flags, width, jnp.arange(width)[None]), axis=1, initial=width)
