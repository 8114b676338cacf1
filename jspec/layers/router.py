"""Routers: which experts each token goes to, and each one's share of the result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.layers.linear import Linear
from jspec.layers.weight import Placement
from jspec.utils.errors import SetupError


class Routes(NamedTuple):
    experts: Int[Array, "tokens choices"]
    shares: Float[Array, "tokens choices"]


class Router(Linear):
    """The likeliest experts under a softmax. With `normalise`, their shares add up to one."""

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        experts: int,
        choices: int,
        normalise: bool = True,
        bias: bool = False,
    ) -> None:
        if not 0 < choices <= experts:
            raise SetupError(
                f"A token cannot use {choices} of {experts} experts. Correct config.json."
            )
        super().__init__((experts, embed), (None, "embed"), place, bias=bias, packable=False)
        self.choices, self.normalise = choices, normalise

    def route(self, x: Float[Array, "tokens embed"]) -> Routes:
        shares, experts = lax.top_k(jax.nn.softmax(self(x, jnp.float32)), self.choices)
        return Routes(experts, self._normalised(shares))

    def _normalised(self, shares: Float[Array, "tokens choices"]) -> Float[Array, "tokens choices"]:
        return shares / (shares.sum(-1, keepdims=True) + 1e-20) if self.normalise else shares


class GroupedRouter(Router):
    """DeepSeek's: the best groups of experts, then the best experts in them.

    A learned correction balances the load. It sways the choice, but not the shares.
    """

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        experts: int,
        choices: int,
        normalise: bool,
        groups: int,
        kept_groups: int,
        gain: float,
    ) -> None:
        super().__init__(
            place.exact, embed=embed, experts=experts, choices=choices, normalise=normalise
        )
        if experts % groups or not choices <= experts // groups * kept_groups <= experts:
            raise SetupError(
                f"{experts} experts in {groups} groups cannot give a token {choices} from "
                f"{kept_groups} of them. Correct config.json."
            )
        self.e_score_correction_bias = place.exact.weight((experts,), (None,))
        self.groups, self.kept_groups, self.gain = groups, kept_groups, gain

    def route(self, x: Float[Array, "tokens embed"]) -> Routes:
        scores = jax.nn.sigmoid(self(x))
        merits = scores + self.e_score_correction_bias.get_value()[None]
        if self.kept_groups < self.groups:
            merits = merits.reshape(len(x), self.groups, -1)
            _, best = lax.top_k(lax.top_k(merits, 2)[0].sum(-1), self.kept_groups)
            kept = jax.nn.one_hot(best, self.groups, dtype=bool).any(1)
            merits = jnp.where(kept[..., None], merits, -jnp.inf).reshape(scores.shape)
        _, experts = lax.top_k(merits, self.choices)
        return Routes(
            experts, self.gain * self._normalised(jnp.take_along_axis(scores, experts, 1))
        )
