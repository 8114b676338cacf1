"""The logits processor that rules out what grammars forbid."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jspec.sampling.processors import Positions, Text


class GrammarMasks(NamedTuple):
    """They hold for a burst's first round only. The state says whether this is that round."""

    given: Bool[Array, ""]
    allowed: UInt32[Array, "rows width words"]
    """A bit for each token, at each of the first `width` positions."""

    def init_state(self, text: Text, vocab: int) -> Bool[Array, ""]:
        return jnp.asarray(self.given)

    def is_active(self, state: Bool[Array, ""]) -> Bool[Array, ""]:
        return state

    def apply(
        self, state: Bool[Array, ""], logits: Float[Array, "rows width vocab"], positions: Positions
    ) -> Float[Array, "rows width vocab"]:
        places = self.allowed.at[jnp.arange(len(logits))[:, None], positions.columns]
        words = places.get(mode="fill", fill_value=2**32 - 1, wrap_negative_indices=False)
        bits = words[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None, None] & 1
        allowed = bits.reshape(*words.shape[:2], -1)[..., : logits.shape[-1]]
        return jnp.where(allowed, logits, -jnp.inf)

    def commit(
        self,
        state: Bool[Array, ""],
        tokens: Int[Array, "rows width"],
        kept: Bool[Array, "rows width"],
    ) -> Bool[Array, ""]:
        return jnp.zeros_like(state)
