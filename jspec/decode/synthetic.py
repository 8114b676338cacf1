"""`synthetic_acceptance_length`: times random weights as if their drafts were accepted."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jspec.sampling.sampler import Judgement


def force_acceptance(
    judgement: Judgement, drafted: Int[Array, " rows"], lengths: Int[Array, " rows"], mean: float
) -> Judgement:
    """Rounds yield `mean` tokens on average, in a pattern as random as the rows' lengths."""
    if not mean:
        return judgement
    chances = jax.vmap(lambda length: jax.random.uniform(jax.random.key(length)))(lengths)
    accepted = int(mean) - 1 + (chances < mean % 1)
    return judgement._replace(accepted=jnp.minimum(accepted, drafted))
