"""The most likely tokens, with one pass over the logits and no sort of the vocabulary."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.acceptance import gather_logits

_BLOCKS = 128, 8


def best_of(
    logits: Float[Array, "*batch vocab"], count: int, blocks: tuple[int, ...] = _BLOCKS
) -> tuple[Float[Array, "*batch count"], Int[Array, "*batch count"]]:
    """`lax.top_k`, which on a GPU would sort the vocabulary.

    The best lie in the blocks with the best maxima, and among those in the best smaller blocks.
    """
    if not blocks:
        return lax.top_k(logits, count)
    (*batch, vocab), size = logits.shape, blocks[0]
    if vocab <= count * size:
        return best_of(logits, count, blocks[1:])
    padding = [(0, 0)] * len(batch) + [(0, -vocab % size)]
    maxima = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*batch, -1, size).max(-1)
    starts = size * jnp.sort(lax.top_k(maxima, count)[1])  # In order, so ties go to lower ids.
    offsets = lax.broadcasted_iota(jnp.int32, (*batch, count, size), len(batch) + 1)
    tokens = (starts[..., None] + offsets).reshape(*batch, -1)
    best, places = best_of(gather_logits(logits, tokens), count, blocks[1:])
    return best, jnp.take_along_axis(starts, places // size, -1, mode="clip") + places % size
