"""Each operation's own tests hold its default to an oracle. Here every candidate matches that."""

import inspect

import jax
import pytest

from jspec.pallas_kernels.acceptance.passes import Sweep
from jspec.pallas_kernels.attention.problem import Attention
from jspec.pallas_kernels.matmul import gpu
from jspec.pallas_kernels.tuning import XLA, Problem
from jspec.pallas_kernels.tuning.trial import Trial, error_of
from tests.pallas_kernels.problems import MORE, REAL, SMALL, every_kernel


def operations(base=Problem):
    own = [kind for kind in base.__subclasses__() if kind.__module__.startswith("jspec")]
    below = {each for kind in own for each in operations(kind)}
    return below if inspect.isabstract(base) else {base, *below}


def test_every_operation_and_every_tile_of_a_product_is_covered():
    assert {*map(type, SMALL), Attention, Sweep} == operations()
    assert {*map(type, REAL + MORE), Attention} == operations()
    offered = {tiles._replace(splits=tiles.splits > 1) for t in gpu._TILES.values() for tiles in t}
    for problems in SMALL, REAL:
        met = [c for p in problems for c in p.candidates() if isinstance(c, gpu.Tiles)]
        assert {tiles._replace(splits=tiles.splits > 1) for tiles in met} >= offered


@pytest.mark.slow
@pytest.mark.parametrize("problem", SMALL, ids=lambda problem: type(problem).__name__)
def test_every_candidate_interpreted(problem):
    def error(key):
        inputs = problem.example(key)
        results = every_kernel(problem)(*inputs)
        return error_of(results, [problem.run(XLA, *inputs)] * len(results), inputs)

    assert jax.jit(error)(jax.random.key(0)) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("problem", REAL + MORE, ids=lambda problem: type(problem).__name__)
def test_every_candidate_on_a_gpu(problem):
    trial = Trial(problem, jax.devices()[0], 2**32)
    trial.make_inputs(*trial.compile_inputs())
    for candidate in problem.candidates():
        assert trial.time(trial.compile(candidate)) > 0
