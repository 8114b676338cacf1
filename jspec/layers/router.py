"""Routers: which experts each token goes to, and each one's share of the result."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jspec.layers.linear import Linear
from jspec.layers.weight import Placement
from jspec.pallas_kernels import Ballot, Routes, RoutingRule, route
from jspec.utils.errors import SetupError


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
        self.rule = RoutingRule(choices, normalise=normalise)

    @property
    def choices(self) -> int:
        return self.rule.choices

    @property
    def corrections(self) -> Float[Array, " experts"] | None:
        return None

    def route(self, x: Float[Array, "tokens embed"], real: Bool[Array, " tokens"]) -> Routes:
        """To this device's experts, for the tokens of every replica that shares them."""
        logits, split = self(x, jnp.float32), self.place.split
        held = logits.shape[1] // split.ways("experts")
        first = jnp.int32(split.index("experts") * held)
        ballot = Ballot(split.pool(logits), self.corrections, split.pool(real), first)
        return route(ballot, self.rule, held, self.place.kernels)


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
        self.rule = replace(
            self.rule, scoring="sigmoid", groups=groups, kept_groups=kept_groups, gain=gain
        )

    @property
    def corrections(self) -> Float[Array, " experts"]:
        return self.e_score_correction_bias.get_value()
