"""Routers: which experts each token goes to, and each one's share of the result."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jspec.layers.linear import Linear
from jspec.layers.weight import Placement
from jspec.pallas_kernels import Ballot, Routes, RoutingRule, group_by_expert, route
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


class HashRouter(Router):
    """A table names each token id's experts. The logits only give them their shares."""

    def __init__(self, place: Placement, *, vocab: int, choices: int, **options: Any) -> None:
        super().__init__(place.exact, choices=choices, **options)
        ids = replace(place, dtype=np.dtype(np.int32))
        self.tid2eid = ids.weight((vocab, choices), ("whole_vocab", None))

    def look_up(
        self,
        x: Float[Array, "tokens embed"],
        ids: Int[Array, " tokens"],
        real: Bool[Array, " tokens"],
    ) -> Routes:
        """In place of `route`."""
        scores, split = self.rule.scores(self(x, jnp.float32)), self.place.split
        experts = jnp.take(self.tid2eid.get_value(), ids, axis=0, mode="clip")
        shares = self.rule.shares(jnp.take_along_axis(scores, experts, 1, mode="clip"))
        held = scores.shape[1] // split.ways("experts")
        chosen = split.pool(jnp.where(real[:, None], experts, -1)) - split.index("experts") * held
        chosen = jnp.where((chosen >= 0) & (chosen < held), chosen, held)
        groups = group_by_expert(chosen, held, self.place.kernels, scores.shape[1])
        return Routes(chosen, split.pool(shares), groups)
