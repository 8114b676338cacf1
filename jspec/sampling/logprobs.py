"""Log-probabilities under the target's raw logits, before any sampling option."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

MAX_LOGPROBS = 20
_BLOCK = 128


class Logprobs(NamedTuple):
    chosen: Float[Array, "*batch"]
    rank: Int[Array, "*batch"]
    """Of the chosen token; the most likely has rank 1."""
    top: Float[Array, "*batch top"]
    top_tokens: Int[Array, "*batch top"]


def logprobs_of(tokens: Int[Array, "*batch"], logits: Float[Array, "*batch vocab"]) -> Logprobs:
    logprobs = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logprobs, tokens[..., None], axis=-1, mode="clip")
    top, top_tokens = _best(logprobs, min(MAX_LOGPROBS, logits.shape[-1]))
    return Logprobs(chosen[..., 0], 1 + (logprobs > chosen).sum(-1), top, top_tokens)


def _best(
    values: Float[Array, "*batch vocab"], count: int
) -> tuple[Float[Array, "*batch count"], Int[Array, "*batch count"]]:
    """`lax.top_k`, which on a GPU would sort the vocabulary. The best lie in the best blocks."""
    *batch, vocab = values.shape
    if vocab <= count * _BLOCK:
        return lax.top_k(values, count)
    padding = [(0, 0)] * len(batch) + [(0, -vocab % _BLOCK)]
    blocks = jnp.pad(values, padding, constant_values=-jnp.inf).reshape(*batch, -1, _BLOCK)
    chosen = jnp.sort(lax.top_k(blocks.max(-1), count)[1])  # In order, so ties go to lower ids.
    candidates = jnp.take_along_axis(blocks, chosen[..., None], -2).reshape(*batch, -1)
    best, places = lax.top_k(candidates, count)
    return best, jnp.take_along_axis(chosen, places // _BLOCK, -1) * _BLOCK + places % _BLOCK
