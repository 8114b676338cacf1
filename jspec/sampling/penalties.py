"""Penalties, logit bias and `min_tokens`: changes to logits that depend on the text so far."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.sampling.state import Penalties, SamplingInputs


class TokenCounts(NamedTuple):
    """Which tokens each row holds. It is counted once per burst, and then kept up to date."""

    in_prompt: Bool[Array, "rows vocab"]
    generated: Float[Array, "rows vocab"]

    @classmethod
    def of(
        cls,
        tokens: Int[Array, "rows max_len"],
        lengths: Int[Array, " rows"],
        options: Penalties,
        vocab: int,
    ) -> Self:
        positions = jnp.arange(tokens.shape[1])[None]
        in_prompt = positions < options.prompt_lengths[:, None]
        generated = ~in_prompt & (positions < lengths[:, None])
        return cls(_spread(tokens, in_prompt, vocab) > 0, _spread(tokens, generated, vocab))

    def add(self, tokens: Int[Array, "rows n"], kept: Bool[Array, "rows n"]) -> Self:
        return self._replace(
            generated=self.generated + _spread(tokens, kept, self.generated.shape[1])
        )


def adjust(
    logits: Float[Array, "rows width vocab"],
    inputs: SamplingInputs,
    lengths: Int[Array, " rows"],
    tally: TokenCounts,
    drafts: Int[Array, "rows drafts"],
    steps: Int[Array, " width"],
) -> Float[Array, "rows width vocab"]:
    """Adjust `logits[:, i]` as if each row's first `steps[i]` drafts had been generated."""
    options, vocab = inputs.penalties, logits.shape[-1]
    assert options is not None
    logits += _spread(options.bias_tokens, options.bias_values, vocab)[:, None]

    too_short = lengths[:, None] + steps[None] < options.min_lengths[:, None]
    stops = _spread(inputs.stop_tokens, jnp.ones(inputs.stop_tokens.shape), vocab) > 0
    logits = jnp.where(too_short[:, :, None] & stops[:, None], -jnp.inf, logits)

    earlier = jnp.arange(drafts.shape[1])[None, None] < steps[None, :, None]
    drafted = (drafts[:, None, :, None] == jnp.arange(vocab)[None, None, None]) & earlier[..., None]
    counts = tally.generated[:, None] + drafted.sum(2)

    repetition = options.repetition_penalty[:, None, None]
    repeated = tally.in_prompt[:, None] | (counts > 0)
    logits = jnp.where(
        repeated, jnp.where(logits > 0, logits / repetition, logits * repetition), logits
    )
    logits -= options.frequency_penalty[:, None, None] * counts
    return logits - options.presence_penalty[:, None, None] * (counts > 0)


def _spread(tokens: Int[Array, "rows n"], values: Array, vocab: int) -> Float[Array, "rows vocab"]:
    """Sum `values` by token. A negative token is padding."""
    rows = jnp.arange(len(tokens))[:, None]
    tokens = jnp.where(tokens < 0, vocab, tokens)
    zeros = jnp.zeros((len(tokens), vocab))
    return zeros.at[rows, tokens].add(values.astype(jnp.float32), mode="drop")
