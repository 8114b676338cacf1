"""What the gated delta rule keeps between blocks, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jspec.pallas_kernels.delta_rule.rules import Rule


class Recurrence(NamedTuple):
    state: Float[Array, "slots heads key_dim value_dim"]
    settled: Int[Array, " slots"]
    """How many positions `state` has taken in."""
    recent: Shaped[Array, "slots ring key_heads inputs"]
    """The inputs of position `p` are at `p % ring`: those to replay, and the convolution's.

    A key head's inputs are its query, its key, and its heads' values and gates, b before a.
    """
    pending: Shaped[Array, "rows ring+width key_heads inputs"] | None = None
    """From a tree's pass until its path is known: each row's inputs, after the ring's."""

    def with_room_for(self, rows: int, width: int) -> Self:
        """For a loop, whose carry has to look the same before a tree's pass as after."""
        _, ring, *inputs = self.recent.shape
        return self._replace(pending=jnp.zeros((rows, ring + width, *inputs), self.recent.dtype))


class Spans(NamedTuple):
    """The positions in each row. A sequence fills adjacent rows, all but the last completely."""

    slots: Int[Array, " rows"]
    starts: Int[Array, " rows"]
    counts: Int[Array, " rows"]
    firsts: Int[Array, " rows"]
    """Where the row's sequence starts in this block, over all the rows that it fills."""
    ends: Int[Array, " rows"]


class Paths(NamedTuple):
    """For a block that is an anchor and then a tree's nodes."""

    ancestors: Bool[Array, "rows nodes nodes"]
    taps: Int[Array, "rows nodes taps"]
    """The columns of the block that each node convolves. Those before it are negative."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class DeltaWeights:
    convolution: Float[Array, "channels taps"]
    log_rates: Float[Array, " heads"]
    rate_biases: Float[Array, " a_size"]
    gains: Float[Array, "#norms size"]
    """Of the outputs' norm, which takes `size` of them at a time."""
    offsets: Float[Array, " channels"] | None = None
    """The convolution's bias."""
    skips: Float[Array, " heads"] | None = None
    """How much of its value a token adds to its output."""
    rule: Rule = field(default=Rule(), metadata={"static": True})
    eps: float = field(metadata={"static": True})
    activation: Callable[[Array], Array] = field(metadata={"static": True})
    """Follows the convolution."""

    def rewind(self, cache: Recurrence) -> int:
        """How far the state trails the newest position."""
        return cache.recent.shape[1] - self.convolution.shape[1] + 1
