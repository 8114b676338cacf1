"""Low-rank adapters, of which each token uses one or none.

A projection holds the factors of all its adapters end to end, and so has two more products whatever
the batch mixes. Between them, a token keeps only its own columns. With two adapters of rank 2:

    adapter 0    . . . .
    adapter 1    x x . .
    adapter 2    . . x x
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jspec.layers.block import AnyBlock
from jspec.layers.weight import Placement
from jspec.pallas_kernels import matmul
from jspec.sharding import Axes

Layer = TypeVar("Layer")


class LowRank(nnx.Module):
    """Room for `count` adapters of a matrix with this `shape`, divided as that matrix is."""

    def __init__(
        self, shape: tuple[int, ...], axes: Axes, place: Placement, count: int, rank: int
    ) -> None:
        self.a = place.weight((count * rank, shape[1]), (None, axes[1]))
        self.b = place.weight((shape[0], count * rank), (axes[0], None))
        self.rank = rank


@dataclass(frozen=True)
class Chosen:
    """What takes a `LowRank`'s place for one block."""

    a: Float[Array, "columns inputs"]
    b: Float[Array, "outputs columns"]
    kept: Bool[Array, "rows width columns"]

    def __call__(self, x: Float[Array, "rows width inputs"]) -> Float[Array, "rows width outputs"]:
        """This device's term, if the inputs are divided."""
        low = matmul(x.astype(self.a.dtype), self.a)
        return matmul(jnp.where(self.kept, low, 0).astype(self.b.dtype), self.b)


def with_adapters(layer: Layer, block: AnyBlock) -> Layer:
    """The layer, with each of the block's tokens passing through its own adapter."""
    if (adapters := block.token_adapters) is None:
        return layer

    def choose(part: Any) -> Any:
        if not isinstance(part, LowRank):
            return part
        a, b = part.a.get_value(), part.b.get_value()
        owners = jnp.arange(len(a)) // part.rank + 1
        return Chosen(a, b, adapters[:, :, None] == owners[None, None])

    return jax.tree.map(choose, layer, is_leaf=lambda part: isinstance(part, LowRank))
