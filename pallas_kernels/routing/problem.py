"""Routing as the tuner sees it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jspec.pallas_kernels.backend import is_interpreted
from jspec.pallas_kernels.matmul.groups import group_by_expert
from jspec.pallas_kernels.routing import gpu, reference
from jspec.pallas_kernels.routing.rule import Ballot, Routes, RoutingRule
from jspec.pallas_kernels.tuning import XLA, Problem


@dataclass(frozen=True)
class Routing(Problem[gpu.Launch]):
    rule: RoutingRule
    experts: int
    held: int
    tokens: int

    def candidates(self) -> list[gpu.Launch]:
        return list(map(gpu.Launch, (8, 4, 16) if self.tokens > 4 else (4, 1, 2)))

    def example(self, key: PRNGKeyArray) -> tuple[Ballot]:
        """A token's logits lie well apart, so that rounding decides no choice."""
        logits = jnp.tile(jnp.linspace(-1, 3, self.experts), (self.tokens, 1))
        logits = jax.random.permutation(key, logits, axis=1, independent=True)
        return (Ballot(logits, None, jnp.ones(self.tokens, bool), jnp.int32(0)),)

    def run(self, candidate: gpu.Launch | None, *inputs: Any) -> Routes:
        [ballot] = inputs
        if candidate is XLA:
            chosen, shares = reference.choose(ballot, self.rule, self.held)
            groups = group_by_expert(chosen, self.held, self.kernels, self.experts)
        else:
            interpret = is_interpreted(self.kernels)
            chosen, shares, groups = gpu.route(ballot, self.rule, self.held, candidate, interpret)
        members, experts, used = groups
        real = jnp.arange(len(experts)) < used
        return Routes(
            chosen, shares, groups._replace(members=members * real[:, None], experts=experts * real)
        )
