"""Log-probabilities under the target's raw logits, before any sampling option."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

MAX_LOGPROBS = 20


class Logprobs(NamedTuple):
    chosen: Float[Array, "*batch"]
    rank: Int[Array, "*batch"]
    """Of the chosen token; the most likely has rank 1."""
    top: Float[Array, "*batch top"]
    top_tokens: Int[Array, "*batch top"]


def logprobs_of(tokens: Int[Array, "*batch"], logits: Float[Array, "*batch vocab"]) -> Logprobs:
    logprobs = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logprobs, tokens[..., None], axis=-1, mode="clip")
    top, top_tokens = jax.lax.top_k(logprobs, min(MAX_LOGPROBS, logits.shape[-1]))
    return Logprobs(chosen[..., 0], 1 + (logprobs > chosen).sum(-1), top, top_tokens)
