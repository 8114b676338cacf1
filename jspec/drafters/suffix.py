"""Suffix drafting: prompt lookup that also searches a corpus of earlier responses."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jspec.drafters.base import DraftContext
from jspec.drafters.ngram import NgramDrafter
from jspec.drafters.ngram_search import NOTHING, best_match, best_matches
from jspec.layers import CacheLayout
from jspec.sampling.tree import pick

_STRETCH = 16384  # A full corpus is long, and on an accelerator every step of a loop has a price.


class CorpusUpdate(NamedTuple):
    """Tokens to store, and the corpus's extent afterwards. Padding has a place past the ring."""

    places: Int[Array, " n"]
    tokens: Int[Array, " n"]
    start: Int[Array, ""]
    size: Int[Array, ""]


class Corpus(NamedTuple):
    """Responses, oldest first and each followed by `NOTHING`: `size` entries from `start` on.

    The host writes it, since only the host knows where a response with a stop string ends.
    """

    ring: Int[Array, " capacity"]
    start: Int[Array, ""]
    size: Int[Array, ""]

    def read(self, positions: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
        tokens = self.ring[(self.start + positions) % len(self.ring)]
        return jnp.where((positions >= 0) & (positions < self.size), tokens, NOTHING)

    def updated(self, update: CorpusUpdate) -> Self:
        ring = self.ring.at[update.places].set(update.tokens, mode="drop")
        return self._replace(ring=ring, start=update.start, size=update.size)


class SuffixDrafter(NgramDrafter):
    """The longest match wins. Among equals the request's own text does, and then the latest."""

    def __init__(self, shortest: int, longest: int, capacity: int, max_responses: int) -> None:
        super().__init__(shortest, longest)
        self.capacity, self.max_responses = capacity, max_responses

    def init_state(self, layout: CacheLayout) -> Corpus:
        return Corpus(jnp.zeros(self.capacity, jnp.int32), jnp.int32(0), jnp.int32(0))

    def find(
        self, state: Corpus, context: DraftContext
    ) -> tuple[Int[Array, " rows"], Int[Array, "rows drafts"]]:
        own_size, own = super().find(None, context)
        ending, stretch = context.last_tokens(self.longest), min(_STRETCH, self.capacity)
        size, place = best_match(ending, state.read, state.size, stretch)
        tokens = state.read(place[:, None] + jnp.arange(context.num_drafts)[None])
        return jnp.maximum(size, own_size), jnp.where((size > own_size)[:, None], tokens, own)

    def find_several(
        self, state: Corpus, context: DraftContext
    ) -> tuple[Int[Array, "rows matches"], Int[Array, "rows matches drafts"]]:
        own_sizes, own = super().find_several(None, context)
        ending, stretch = context.last_tokens(self.longest), min(_STRETCH, self.capacity)
        sizes, places = best_matches(ending, state.read, state.size, stretch, context.beam)
        tokens = state.read(places[..., None] + jnp.arange(context.num_drafts)[None, None])
        sizes, kept = lax.top_k(jnp.hstack([own_sizes, sizes]), context.beam)
        return sizes, pick(jnp.hstack([own, tokens]), kept)
