"""The delta rule as the tuner sees it: its shape, its candidates, and inputs to time."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jspec.pallas_kernels.backend import is_interpreted
from jspec.pallas_kernels.delta_rule import gpu, reference
from jspec.pallas_kernels.delta_rule.operands import DeltaWeights, Recurrence, Spans
from jspec.pallas_kernels.delta_rule.rules import KimiRule, MambaRule, Rule
from jspec.pallas_kernels.storage import to_storage
from jspec.pallas_kernels.tuning import XLA, Problem

_TAPS = 4


@dataclass(frozen=True)
class DeltaRule(Problem[gpu.Tiles]):
    dtype: str
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    rows: int
    tokens: int
    """In each row, with those that it replays."""
    rule: ClassVar[Rule] = Rule()
    """Of the example."""

    def candidates(self) -> list[gpu.Tiles | None]:
        """A narrower band makes more programs, but each of them prepares the keys again."""
        return [gpu.Tiles(32, 4), gpu.Tiles(64, 8), gpu.Tiles(16, 4)]

    def example(self, key: PRNGKeyArray) -> tuple[Array, Array, DeltaWeights, Recurrence, Spans]:
        """Each row goes on with a sequence of its own, and replays nothing."""
        rows, heads, keys = self.rows, self.heads, iter(jax.random.split(key, 8))
        values = heads * self.value_dim
        channels = 2 * self.key_heads * self.key_dim + values
        b_size, a_size = self.rule.gate_sizes(heads, self.key_dim)

        def random(*shape: int) -> Array:
            return jax.random.uniform(next(keys), shape, minval=-1)

        weights = DeltaWeights(
            convolution=random(channels, _TAPS).astype(self.dtype),
            log_rates=random(heads),
            rate_biases=random(a_size),
            gains=random(1, self.value_dim).astype(self.dtype),
            rule=self.rule,
            eps=1e-6,
            activation=jax.nn.silu,
        )
        starts, counts = (jnp.full(rows, n, jnp.int32) for n in (_TAPS, self.tokens))
        recent = random(
            rows, _TAPS - 1, self.key_heads, (channels + b_size + a_size) // self.key_heads
        )
        state = random(rows, heads, self.key_dim, self.value_dim)
        return (
            random(rows, self.tokens, channels + values),
            random(rows, self.tokens, b_size + a_size),
            weights,
            Recurrence(state, starts, to_storage(recent, self.dtype)),
            Spans(jnp.arange(rows), starts, counts, starts, starts + counts),
        )

    def run(self, candidate: gpu.Tiles | None, *inputs: Any) -> tuple[Array, Recurrence]:
        if candidate is XLA:
            return reference.run(*inputs, dtype=self.dtype)
        interpret = is_interpreted(self.kernels)
        return gpu.run(*inputs, dtype=self.dtype, tiles=candidate, interpret=interpret)


class KimiDelta(DeltaRule):
    rule = KimiRule(floor=-5)


class StateSpace(DeltaRule):
    rule = MambaRule()


PROBLEMS = {type(problem.rule): problem for problem in (DeltaRule, KimiDelta, StateSpace)}
