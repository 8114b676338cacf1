"""The choice of experts in plain `jnp`."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.routing.rule import Ballot, RoutingRule


def choose(
    ballot: Ballot, rule: RoutingRule, held: int
) -> tuple[Int[Array, "tokens choices"], Float[Array, "tokens choices"]]:
    scores = rule.scores(ballot.logits)
    merits = scores if ballot.corrections is None else scores + ballot.corrections[None]
    if rule.kept_groups < rule.groups:
        by_group = merits.reshape(len(merits), rule.groups, -1)
        _, best = lax.top_k(lax.top_k(by_group, 2)[0].sum(-1), rule.kept_groups)
        kept = jax.nn.one_hot(best, rule.groups, dtype=bool).any(1)
        merits = jnp.where(kept[..., None], by_group, -jnp.inf).reshape(scores.shape)
    best, experts = lax.top_k(merits, rule.choices)
    if ballot.corrections is not None:
        best = jnp.take_along_axis(scores, experts, 1)
    chosen = experts - ballot.first
    mine = ballot.real[:, None] & (chosen >= 0) & (chosen < held)
    return jnp.where(mine, chosen, held), rule.shares(best)
