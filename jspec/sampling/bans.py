"""The logits processor for `allowed_token_ids` and `bad_words`."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jspec.sampling.processors import Positions, Text

MAX_PHRASE_LENGTH = 64
MAX_PHRASE_TOKENS = 2048

Recent = Int[Array, "rows recent"]
"""The end of each row's output, after as many -1s as it is too short by."""


class Bans(NamedTuple):
    """A phrase is several tokens, whose last is ruled out when the output ends with the others.

    A row's phrases lie end to end, padded with -1. [5, 6, 7] and [8, 9] are:

        phrases    5  6  7  8  9 -1
        distances  2  1  0  1  0  0
    """

    given: Bool[Array, ""]
    banned: UInt32[Array, "rows words"]
    """A bit for each token that is always ruled out."""
    phrases: Int[Array, "rows entries"]
    distances: Int[Array, "rows entries"]
    """From each of those tokens to the last of its phrase."""
    prompt_lengths: Int[Array, " rows"]

    def init_state(self, text: Text, vocab: int) -> Recent:
        places = text.lengths[:, None] + jnp.arange(-MAX_PHRASE_LENGTH, 0)[None]
        tokens = text.history.at[text.slots[:, None], places].get(mode="clip")
        return jnp.where(places >= self.prompt_lengths[:, None], tokens, -1)

    def is_active(self, state: Recent) -> Bool[Array, ""]:
        return self.given

    def apply(
        self, state: Recent, logits: Float[Array, "rows width vocab"], positions: Positions
    ) -> Float[Array, "rows width vocab"]:
        rows, width, vocab = logits.shape
        phrases, distances = self.phrases[:, None], self.distances[:, None]
        before = jnp.concatenate([state[:, None].repeat(width, 1), positions.paths], -1)
        places = MAX_PHRASE_LENGTH + positions.steps[..., None] - distances
        differs = (distances > 0) & (
            jnp.take_along_axis(before, places, -1, mode="clip") != phrases
        )

        each = jnp.arange(rows)[:, None, None], jnp.arange(width)[None, :, None]
        ends = jnp.arange(phrases.shape[-1])[None, None] + distances
        differences = jnp.zeros(differs.shape, jnp.int32).at[*each, ends].add(differs.astype(int))
        last = jnp.where((distances == 0) & (differences == 0), phrases, -1)

        bits = self.banned[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None] & 1
        logits = jnp.where(bits.reshape(rows, 1, -1)[..., :vocab], -jnp.inf, logits)
        return logits.at[*each, last].set(-jnp.inf, mode="drop", wrap_negative_indices=False)

    def commit(
        self, state: Recent, tokens: Int[Array, "rows width"], kept: Bool[Array, "rows width"]
    ) -> Recent:
        places = kept.sum(1, keepdims=True) + jnp.arange(MAX_PHRASE_LENGTH)[None]
        return jnp.take_along_axis(jnp.concatenate([state, tokens], 1), places, 1, mode="clip")
