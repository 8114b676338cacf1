"""The logits processor for penalties, logit bias and `min_tokens`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.sampling.processors import Positions, Text

_PADDED: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}

Counts = Int[Array, "rows vocab"]
"""Twice the times that a row has generated each token, plus one if its prompt holds that."""


class Penalties(NamedTuple):
    """Lists of ids are padded with -1."""

    given: Bool[Array, ""]
    repetition_penalty: Float[Array, " rows"]
    frequency_penalty: Float[Array, " rows"]
    presence_penalty: Float[Array, " rows"]
    prompt_lengths: Int[Array, " rows"]
    min_lengths: Int[Array, " rows"]
    """No stop token may be chosen while a sequence is shorter than this."""
    bias_tokens: Int[Array, "rows biased"]
    bias_values: Float[Array, "rows biased"]

    def init_state(self, text: Text, vocab: int) -> Counts:
        shape = len(text.slots), vocab

        def count() -> Counts:
            tokens, places = text.history[text.slots], jnp.arange(text.history.shape[1])[None]
            in_prompt = places < self.prompt_lengths[:, None]
            prompt = jnp.where(in_prompt, tokens, -1)
            counts = jnp.zeros(shape, jnp.int32).at[_rows(tokens), prompt].set(1, **_PADDED)
            return self.commit(counts, tokens, ~in_prompt & (places < text.lengths[:, None]))

        return lax.cond(self.given, count, lambda: lax.empty(shape, jnp.int32))

    def is_active(self, state: Counts) -> Bool[Array, ""]:
        return self.given

    def apply(
        self, state: Counts, logits: Float[Array, "rows width vocab"], positions: Positions
    ) -> Float[Array, "rows width vocab"]:
        lengths, paths, stop_tokens, _ = positions
        rows, columns = _rows(lengths)[..., None], jnp.arange(paths.shape[1])[None, :, None]
        biased = logits.at[rows, columns, self.bias_tokens[:, None]]
        logits = biased.add(self.bias_values[:, None], **_PADDED)

        too_short = lengths[:, None] + positions.steps < self.min_lengths[:, None]
        stops = jnp.where(too_short[..., None], stop_tokens[:, None], -1)
        logits = logits.at[rows, columns, stops].set(-jnp.inf, **_PADDED)

        # Only the drafted tokens have other counts at each position, so they are done apart.
        drafted = rows, columns, paths
        counts = state[rows, paths] + 2 * (paths[..., None] == paths[..., None, :]).sum(-1)
        # The barrier has them read first, so that the rest can be done in place.
        own, logits = lax.optimization_barrier((self._penalise(logits[drafted], counts), logits))
        return self._penalise(logits, state[:, None]).at[drafted].set(own, **_PADDED)

    def commit(
        self, state: Counts, tokens: Int[Array, "rows width"], kept: Bool[Array, "rows width"]
    ) -> Counts:
        return state.at[_rows(tokens), jnp.where(kept, tokens, -1)].add(2, **_PADDED)

    def _penalise(
        self, logits: Float[Array, "rows width n"], counts: Int[Array, "#rows #width n"]
    ) -> Float[Array, "rows width n"]:
        repetition, generated = self.repetition_penalty[:, None, None], counts >> 1
        repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
        logits = jnp.where(counts > 0, repeated, logits)
        logits -= self.frequency_penalty[:, None, None] * generated
        return logits - self.presence_penalty[:, None, None] * (generated > 0)


def _rows(array: Array) -> Int[Array, "rows 1"]:
    return jnp.arange(len(array))[:, None]
