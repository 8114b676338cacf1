"""What tells the recurrences apart. Kernels and the reference both call these on their arrays.

Each head has a state S, which is zero at position 0. A token has a query q, a key k and a value v,
gates a and b, and a gate z for its output. The bias of a has been added to it already.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


@dataclass(frozen=True)
class Rule:
    """Gated DeltaNet's (arXiv 2412.06464). Its q and k are scaled to unit length.

        S <- exp(-exp(log_rate) softplus(a)) S;   S <- S + k sigmoid(b) (v - k S)

    A head's output is `rms_norm(q S / sqrt(key_dim)) gate(z)`.
    """

    gate: Callable[[Array], Array] = jax.nn.silu
    corrects: ClassVar[bool] = True
    """Whether a token takes from its value what the state holds for its key."""
    by_channel: ClassVar[bool] = False
    """Whether each of a key's channels has an a of its own."""

    def gate_sizes(self, heads: int, key_dim: int) -> tuple[int, int]:
        """Of b and of a, for so many heads."""
        return heads * self.corrects, heads * (key_dim if self.by_channel else 1)

    def scaled(self, queries: Array, keys: Array, key_dim: int) -> tuple[Array, Array]:
        return _unit(queries) * key_dim**-0.5, _unit(keys)

    def log_decays(self, a: Array, log_rates: Array) -> Array:
        return -jnp.exp(log_rates) * jax.nn.softplus(a)

    def strengths(self, b: Array) -> Array:
        return jax.nn.sigmoid(b)

    def finish(self, outputs: Array, z: Array, norm: Callable[[Array], Array]) -> Array:
        return norm(outputs) * self.gate(z)


@dataclass(frozen=True)
class KimiRule(Rule):
    """Kimi's delta attention (arXiv 2510.26692): each row of the state decays at its own rate.

    With a `floor`, the logarithm of a token's decay is `floor sigmoid(exp(log_rate) a)`.
    """

    gate: Callable[[Array], Array] = jax.nn.sigmoid
    floor: float | None = None
    by_channel: ClassVar[bool] = True

    def log_decays(self, a: Array, log_rates: Array) -> Array:
        if self.floor is None:
            return super().log_decays(a, log_rates)
        return self.floor * jax.nn.sigmoid(jnp.exp(log_rates) * a)


@dataclass(frozen=True)
class MambaRule(Rule):
    """Mamba-2's (arXiv 2405.21060), whose C, B and x are q, k and v. Its one gate is a and b both.

        step = softplus(a);   S <- exp(-exp(log_rate) step) S + k step v

    The output is `rms_norm((q S + skip v) gate(z))`, over all the heads that share a key head.
    """

    least_step: float = 0
    most_step: float = float("inf")
    corrects: ClassVar[bool] = False

    def scaled(self, queries: Array, keys: Array, key_dim: int) -> tuple[Array, Array]:
        return queries, keys

    def log_decays(self, a: Array, log_rates: Array) -> Array:
        return -jnp.exp(log_rates) * self.strengths(a)

    def strengths(self, b: Array) -> Array:
        most = min(self.most_step, float(jnp.finfo(b.dtype).max))
        return jnp.clip(jax.nn.softplus(b), self.least_step, most)

    def finish(self, outputs: Array, z: Array, norm: Callable[[Array], Array]) -> Array:
        return norm(outputs * self.gate(z))


def _unit(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
