"""Choosing a token from logits, which are read as seldom as can be and never rewritten."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.acceptance.noise import Keys
from jspec.pallas_kernels.acceptance.passes import sweep
from jspec.pallas_kernels.acceptance.scores import Draw, Residual, Shaping, score
from jspec.pallas_kernels.backend import Kernels


class Peaks(NamedTuple):
    token: Int[Array, "rows width"]
    """The first with the greatest logit. NaN counts as infinity."""
    logit: Float[Array, "rows width"]
    finite: Bool[Array, "rows width"]
    """Whether all of the position's logits are."""


def find_peaks(logits: Float[Array, "rows width vocab"], *, kernels: Kernels) -> Peaks:
    token, logit, not_finite = sweep(logits, kernels=kernels)
    return Peaks(token, logit, not_finite == 0)


class Distribution(NamedTuple):
    """At each position, the softmax of `shaping.log_weights(logits)`."""

    logits: Float[Array, "rows width vocab"]
    shaping: Shaping
    candidates: Int[Array, "rows width count"]
    """Distinct tokens, padded with ids past the vocabulary."""
    wide: Bool[Array, "rows width"]
    """Where this is false, only the candidates count, and no other logit is read."""

    def log_weights(self, logits: Float[Array, "rows width n"]) -> Float[Array, "rows width n"]:
        return Shaping(*map(jnp.atleast_3d, self.shaping)).log_weights(logits)

    def total(
        self, wanted: Bool[Array, "#rows #width"] | bool = True
    ) -> Float[Array, "rows width"]:
        """The sum of the weights. It means nothing at a position that is not `wanted`."""

        def summed(logits: Array) -> Array:
            return jnp.exp(self.log_weights(logits)).sum(-1)

        few, wide = summed(gather_logits(self.logits, self.candidates)), self.wide & wanted
        return lax.cond(wide.any(), lambda: jnp.where(wide, summed(self.logits), few), lambda: few)

    def sample(
        self,
        keys: Keys,
        residual: Residual | None = None,
        draft_probs: Float[Array, "rows width-1 vocab"] | None = None,
        *,
        kernels: Kernels,
    ) -> tuple[Int[Array, "rows width"], Float[Array, "rows width"]]:
        """A token from this distribution, or from its residual, and the residual's mass."""
        (rows, width, vocab), tokens = self.logits.shape, self.candidates
        draw, probs = Draw(self.shaping, keys, residual), None
        if draft_probs is not None:
            at = jnp.arange(rows)[:, None, None], jnp.arange(width)[None, :, None], tokens
            probs = draft_probs.at[at].get(mode="clip")
        logits = gather_logits(self.logits, tokens)
        scores, spare = score(tokens, logits, probs, jax.tree.map(jnp.atleast_3d, draw))
        is_best = scores == scores.max(-1, keepdims=True)
        token, mass = jnp.min(tokens, axis=-1, where=is_best, initial=vocab - 1), spare.sum(-1)

        def from_all() -> tuple[Array, Array]:
            found = sweep(self.logits, draft_probs, draw, self.wide, kernels=kernels)
            return jnp.where(self.wide, found.token, token), jnp.where(self.wide, found.total, mass)

        return lax.cond(self.wide.any(), from_all, lambda: (token, mass))


def gather_logits(
    logits: Float[Array, "*batch vocab"], tokens: Int[Array, "*batch n"]
) -> Float[Array, "*batch n"]:
    """Minus infinity for a token past the vocabulary."""
    return jnp.take_along_axis(logits, tokens, -1, mode="fill", fill_value=-jnp.inf)
