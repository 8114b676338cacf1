"""What a pass over the vocabulary computes for each token. It is elementwise, for kernels to share.

Each field below has one number for each position.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.acceptance.noise import Keys

# Where the target has no mass to spare, which only rounding lets a rejection reach, its own
# logits decide. They are lowered by this much, to below the logarithm of any float32.
FALLBACK = 256.0


class Shaping(NamedTuple):
    """Temperature and truncation, applied as the logits are read."""

    peak: Float[Array, "*batch"]
    """The greatest logit."""
    temperature: Float[Array, "*batch"]
    floor: Float[Array, "*batch"]
    """The least logit that is kept. Logits are compared as they are, so no rounding moves it."""

    def log_weights(self, logits: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        return jnp.where(logits >= self.floor, (logits - self.peak) / self.temperature, -jnp.inf)


class Residual(NamedTuple):
    """Describes `max(weight * target_probs - draft_probs, 0)`, which replaces a rejected draft."""

    lse: Float[Array, "*batch"]
    """The logsumexp of the target's log-weights."""
    weight: Float[Array, "*batch"]
    drafts_left: Int[Array, "*batch"]
    """Unless this is positive, there is no draft to subtract."""


class Draw(NamedTuple):
    """A sample, taken as the argmax under Gumbel noise."""

    shaping: Shaping
    keys: Keys
    residual: Residual | None = None


def score(
    tokens: Int[Array, "*batch"],
    logits: Float[Array, "*batch"],
    draft_probs: Float[Array, "*batch"] | None,
    draw: Draw | None,
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    """What to take the argmax of, and what to sum.

    Without a draw those are the logits, with infinity for NaN, and a count of the ones that are not
    finite. With one they are the noisy log-weights, and the residual.
    """
    if draw is None:
        is_finite = jnp.abs(logits) < jnp.inf
        return jnp.where(logits <= jnp.inf, logits, jnp.inf), jnp.where(is_finite, 0.0, 1.0)
    scores, spare = draw.shaping.log_weights(logits), jnp.zeros_like(logits)
    if draw.residual is not None and draft_probs is not None:
        scores, spare = _subtract(scores, draft_probs, draw.residual)
    return scores + draw.keys.gumbel(tokens), spare


def _subtract(log_weights: Array, draft_probs: Array, residual: Residual) -> tuple[Array, Array]:
    log_probs, drafted = log_weights - residual.lse, residual.drafts_left > 0
    spare = jnp.maximum(residual.weight * jnp.exp(log_probs) - draft_probs, 0)
    scores = jnp.where(spare > 0, jnp.log(spare), log_probs - FALLBACK)
    return jnp.where(drafted, scores, log_weights), spare


class Winners(NamedTuple):
    """The result of a pass."""

    token: Int[Array, "rows width"]
    """The first with the highest score."""
    score: Float[Array, "rows width"]
    total: Float[Array, "rows width"]
