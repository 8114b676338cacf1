"""The routing and delta rule kernels at real sizes, for the GPU with the least shared memory."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec, use_abstract_mesh

from jspec.pallas_kernels import Ballot, RoutingRule, route
from jspec.pallas_kernels.delta_rule.operands import Paths
from jspec.pallas_kernels.delta_rule.problem import DeltaRule, KimiDelta, StateSpace
from tests.compiled.gpus import absent_gpu

pytestmark = pytest.mark.slow

DEEPSEEK = RoutingRule(8, "sigmoid", groups=8, kept_groups=4, gain=2.5)


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def kernels_of(function, *arguments):
    mesh = Mesh(absent_gpu("NVIDIA L4").devices, "x")
    with use_abstract_mesh(mesh.abstract_mesh):
        jitted = jax.jit(function, in_shardings=NamedSharding(mesh, PartitionSpec()))
        text = jitted.lower(*arguments).compile().as_text()
    return re.findall(r"xla\.gpu\.triton.*/(\w+)/pallas_call", text)


@pytest.mark.parametrize(
    ("tokens", "experts", "rule", "expected"),
    [
        (1, 256, DEEPSEEK, ["routing"]),
        (512, 512, RoutingRule(10), ["routing", "grouping"]),
        pytest.param(8192, 256, DEEPSEEK, ["routing"], marks=pytest.mark.extended),
    ],
)
def test_routing(tokens, experts, rule, expected):
    corrections = array(experts) if rule == DEEPSEEK else None
    real, first = array(tokens, dtype=bool), array(dtype=jnp.int32)
    run = functools.partial(route, rule=rule, held=experts, kernels="pallas")
    assert kernels_of(run, Ballot(array(tokens, experts), corrections, real, first)) == expected


@pytest.mark.extended
def test_every_candidate_of_the_delta_rule():
    """Qwen3.5-27B has three heads to a key head, and 48 in all."""
    problem = DeltaRule("pallas", "bfloat16", 16, 48, 128, 128, rows=8, tokens=256)
    inputs = jax.eval_shape(problem.example, jax.random.key(0))
    for candidate in problem.candidates():
        names = kernels_of(functools.partial(problem.run, candidate), *inputs)
        assert names == ["delta_inputs", "delta_rule", "delta_outputs"]


@pytest.mark.extended
@pytest.mark.parametrize(
    "problem",
    [
        DeltaRule("pallas", "bfloat16", 16, 32, 128, 128, rows=2, tokens=64),
        KimiDelta("pallas", "bfloat16", 16, 16, 128, 128, rows=2, tokens=17),
        StateSpace("pallas", "bfloat16", 8, 128, 128, 64, rows=2, tokens=64),
    ],
    ids=lambda problem: type(problem).__name__,
)
def test_each_rule_with_the_largest_tree(problem):
    inputs, nodes = jax.eval_shape(problem.example, jax.random.key(0)), problem.tokens - 1
    paths = Paths(array(2, nodes, nodes, dtype=bool), array(2, nodes, 4, dtype=jnp.int32))
    names = kernels_of(functools.partial(problem.run, problem.choose()), *inputs, paths)
    assert names == ["delta_inputs", "delta_rule", "delta_outputs"]
