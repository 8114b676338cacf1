"""Log-probabilities under the target's raw logits, before any sampling option."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.sampling.candidates import best_of

MAX_LOGPROBS = 20


class Logprobs(NamedTuple):
    chosen: Float[Array, "*batch"]
    rank: Int[Array, "*batch"]
    """Of the chosen token; the most likely has rank 1."""
    top: Float[Array, "*batch top"]
    top_tokens: Int[Array, "*batch top"]


def logprobs_of(tokens: Int[Array, "*batch"], logits: Float[Array, "*batch vocab"]) -> Logprobs:
    top, top_tokens = best_of(logits, min(MAX_LOGPROBS, logits.shape[-1]))
    chosen, peak = jnp.take_along_axis(logits, tokens[..., None], -1, mode="clip"), top[..., :1]
    lse, rank = jnp.log(jnp.exp(logits - peak).sum(-1, keepdims=True)), (logits > chosen).sum(-1)
    return Logprobs((chosen - peak - lse)[..., 0], 1 + rank, top - peak - lse, top_tokens)


def no_logprobs(*batch: int, vocab: int) -> Logprobs:
    """Zeros, in the shapes that `logprobs_of` gives."""
    one, top = jnp.zeros(batch), jnp.zeros((*batch, min(MAX_LOGPROBS, vocab)))
    return Logprobs(one, one.astype(jnp.int32), top, top.astype(jnp.int32))
