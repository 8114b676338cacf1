"""Temperature, then min-p, top-k and top-p, with no sort of the vocabulary."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jspec.sampling.state import SamplingTensors


def truncate(
    logits: Float[Array, "rows width vocab"], options: SamplingTensors
) -> Float[Array, "rows width vocab"]:
    """Logits to sample from: at most zero, and minus infinity where a token is ruled out.

    Tokens that tie with the last one kept are kept too.
    """
    temperature, top_k, top_p, min_p = (
        option[:, None, None]
        for option in (options.temperature, options.top_k, options.top_p, options.min_p)
    )
    logits = (logits - logits.max(-1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)
    logits = jnp.where(logits >= jnp.log(min_p), logits, -jnp.inf)

    def keep_top_k(logits: Array) -> Array:
        return _keep_best(logits, jnp.ones_like(logits), top_k, top_k > 0)

    def keep_top_p(logits: Array) -> Array:
        weights = jnp.exp(logits)
        return _keep_best(logits, weights, top_p * weights.sum(-1, keepdims=True), top_p < 1)

    logits = lax.cond((top_k > 0).any(), keep_top_k, lambda logits: logits, logits)
    return lax.cond((top_p < 1).any(), keep_top_p, lambda logits: logits, logits)


def _keep_best(
    logits: Float[Array, "rows width vocab"],
    weights: Float[Array, "rows width vocab"],
    goal: Float[Array, "rows 1_or_width 1"],
    wanted: Bool[Array, "rows 1 1"],
) -> Float[Array, "rows width vocab"]:
    """Keep the fewest best tokens whose weights reach `goal`.

    Non-negative floats sort as their bits do. So the cut, as a distance below the best logit, is
    found exactly, one bit at a time: it is the largest that leaves too little weight above it.
    """
    distance = lax.bitcast_convert_type(logits, jnp.int32) & 0x7FFFFFFF

    def try_bit(index: Array, cut: Array) -> Array:
        further = cut | (1 << (30 - index))
        above = jnp.where(distance < further, weights, 0).sum(-1, keepdims=True)
        return jnp.where(above < goal, further, cut)

    cut = lax.fori_loop(0, 31, try_bit, jnp.zeros_like(distance[..., :1]))
    return jnp.where((distance <= cut) | ~wanted, logits, -jnp.inf)
