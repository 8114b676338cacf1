"""A pass over the vocabulary, in plain `jnp`."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jspec.pallas_kernels.acceptance.scores import Draw, Winners, score


def sweep(
    logits: Float[Array, "rows width vocab"],
    draft_probs: Float[Array, "rows width-1 vocab"] | None,
    draw: Draw | None,
) -> Winners:
    if draft_probs is not None:
        draft_probs = jnp.pad(draft_probs, ((0, 0), (0, 1), (0, 0)), mode="edge")
    tokens = lax.broadcasted_iota(jnp.int32, logits.shape, 2)
    scores, terms = score(tokens, logits, draft_probs, jax.tree.map(jnp.atleast_3d, draw))
    if draw is None:
        start = Winners(jnp.int32(logits.shape[2] - 1), jnp.float32(-jnp.inf), jnp.float32(0))
        return lax.reduce(Winners(tokens, scores, terms), start, _merge, (2,))
    # A CPU runs that reduction one number at a time. The noise would be slow inside it, and the
    # small terms of a sum would be rounded away.
    best = scores.max(-1)
    return Winners((scores == best[..., None]).argmax(-1), best, terms.sum(-1))


def _merge(a: Winners, b: Winners) -> Winners:
    first = (a.score > b.score) | ((a.score == b.score) & (a.token < b.token))
    token, best = jnp.where(first, a.token, b.token), jnp.where(first, a.score, b.score)
    return Winners(token, best, a.total + b.total)
