"""What a router is given, and what it decides."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.matmul.groups import Groups


@dataclass(frozen=True)
class RoutingRule:
    """A token takes the `choices` experts of most merit, and the first of any that tie.

    It looks only in the `kept_groups` of its `groups` whose two best merits add up to most. An
    expert's share is its score times `gain`. With `normalise`, the shares add up to `gain`.
    """

    choices: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalise: bool = True
    groups: int = 1
    kept_groups: int = 1
    gain: float = 1.0

    def scores(self, logits: Float[Array, "tokens experts"]) -> Float[Array, "tokens experts"]:
        if self.scoring == "sqrtsoftplus":
            return jnp.sqrt(jax.nn.softplus(logits))
        return jax.nn.softmax(logits) if self.scoring == "softmax" else jax.nn.sigmoid(logits)

    def shares(self, scores: Float[Array, "tokens choices"]) -> Float[Array, "tokens choices"]:
        if self.normalise:
            scores /= scores.sum(-1, keepdims=True) + 1e-20
        return self.gain * scores


class Ballot(NamedTuple):
    logits: Float[Array, "tokens experts"]
    corrections: Float[Array, " experts"] | None
    """An expert's merit is its score plus this."""
    real: Bool[Array, " tokens"]
    """Padding chooses no expert, or it would cost as much as a token."""
    first: Int[Array, ""]
    """The first of the experts that this device holds."""


class Routes(NamedTuple):
    chosen: Int[Array, "tokens choices"]
    """Counted among the experts held. Any other choice, and padding's, is one past the last."""
    shares: Float[Array, "tokens choices"]
    groups: Groups
