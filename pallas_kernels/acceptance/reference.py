"""Acceptance's pass over the vocabulary, in plain `jnp`."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# Where the target has no mass to spare, which only rounding lets a rejection reach, its own
# logits decide. They are lowered by this much, to below the logarithm of any float32.
FALLBACK = 256.0


class Residual(NamedTuple):
    """Describes `max(weights * target_probs - draft_probs, 0)`, which replaces a rejected draft."""

    draft_probs: Float[Array, "rows drafts vocab"]
    lse: Float[Array, "rows drafts+1"]
    """The logsumexp of the target's logits."""
    weights: Float[Array, "rows drafts+1"]
    lengths: Int[Array, " rows"]
    """Positions from here on have no draft to subtract."""


def subtract(
    logits: Float[Array, "*shape"],
    draft_probs: Float[Array, "*shape"],
    lse: Float[Array, "*#shape"],
    weight: Float[Array, "*#shape"],
    drafted: Bool[Array, "*#shape"],
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """The logits to sample from, and the residual. Elementwise, so that kernels can use it."""
    log_probs = logits - lse
    spare = jnp.maximum(weight * jnp.exp(log_probs) - jnp.where(drafted, draft_probs, 0), 0)
    scores = jnp.where(spare > 0, jnp.log(spare), log_probs - FALLBACK)
    return jnp.where(drafted, scores, logits), spare


def choose(
    logits: Float[Array, "rows width vocab"],
    noise: Float[Array, "rows width vocab"] | None,
    residual: Residual | None,
) -> tuple[Int[Array, "rows width"], Float[Array, "rows width"]]:
    """At each position, the first token with the highest noisy score, and the residual's mass."""
    mass = jnp.zeros(logits.shape[:2])
    if residual is not None:
        drafted = jnp.arange(logits.shape[1])[None] < residual.lengths[:, None]
        logits, spare = subtract(
            logits,
            jnp.pad(residual.draft_probs, ((0, 0), (0, 1), (0, 0))),
            residual.lse[..., None],
            residual.weights[..., None],
            drafted[..., None],
        )
        mass = spare.sum(-1)
    return jnp.argmax(logits if noise is None else logits + noise, axis=-1), mass
