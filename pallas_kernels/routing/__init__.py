"""Routing: from a router's logits to each token's experts, and each expert's tiles of tokens."""

from jspec.pallas_kernels.backend import Kernels, is_interpreted, uses_triton
from jspec.pallas_kernels.matmul.groups import group_by_expert
from jspec.pallas_kernels.routing import gpu, reference
from jspec.pallas_kernels.routing.problem import Routing
from jspec.pallas_kernels.routing.rule import Ballot, Routes, RoutingRule
from jspec.pallas_kernels.tuning import size_class

__all__ = ["Ballot", "Routes", "RoutingRule", "route"]


def route(ballot: Ballot, rule: RoutingRule, held: int, kernels: Kernels) -> Routes:
    """For a device that has `held` of the experts.

    A token whose logits are NaN still takes distinct experts, and its shares are NaN.
    """
    if uses_triton(kernels):
        tokens, experts = ballot.logits.shape
        problem = Routing(kernels, rule, experts, held, size_class(tokens, 4, 1024))
        return gpu.route(ballot, rule, held, problem.choose(), is_interpreted(kernels))
    chosen, shares = reference.choose(ballot, rule, held)
    return Routes(chosen, shares, group_by_expert(chosen, held, kernels, ballot.logits.shape[1]))
