from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jspec.pallas_kernels.tuning import Choices, Problem, choosing, size_class


@dataclass(frozen=True)
class Scale(Problem):
    rows: int

    def candidates(self):
        return [2, 3]

    def example(self, key):
        return (jnp.ones(self.rows),)

    def run(self, candidate, x):
        return x * candidate


def test_choices_key_every_trace_and_see_every_problem():
    problem = Scale("interpret", 1)
    inner = jax.jit(lambda x: problem.run(problem.choose(), x))
    outer = jax.jit(lambda x: inner(x))
    assert outer(1) == 2
    for winner, expected in [("3", 3), ("no longer offered", 2), ("3", 3)]:
        with choosing(choices := Choices({"Scale kernels=interpret rows=1": winner})):
            assert outer(1) == expected
        assert list(choices.asked) == [problem]
    assert outer(1) == 2


def test_size_classes():
    assert [size_class(n) for n in (1, 2, 4, 5, 16, 17, 10**6)] == [1, 4, 4, 16, 16, 64, 4096]
